// The three ways to name workers other than the API. Each takes what a worker leaves out from `defaults`, and throws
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

/// A worker's id is its address and HTTP port.
std::vector<WorkerSpec> workers_at_addresses(const std::vector<std::string>& addresses, const DiscoveryOptions& options,
                                             const WorkerSpec& defaults);

}  // namespace kvatlas
