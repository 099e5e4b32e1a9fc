// Workers that are named in flags or in the file. Each takes what a worker leaves out from `defaults`, and throws
// std::invalid_argument.
#pragma once

#include "service/config_file.hpp"
#include "service/serve.hpp"

namespace kvatlas {

/// Each is ID[:RANK]=ADDRESS[+ADDRESS...].
std::vector<WorkerSpec> workers_from_flags(const std::vector<std::string>& items, const WorkerSpec& defaults);

/// The [[workers]] tables, whose keys are the fields of /register.
std::vector<WorkerSpec> workers_from_config(const ConfigFile& config, const std::string& path,
                                            const WorkerSpec& defaults);

}  // namespace kvatlas
