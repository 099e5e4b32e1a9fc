// The file from which a restarted relay rebuilds its mirror.
#pragma once

#include <kvatlas/events/source.hpp>

#include <filesystem>

namespace kvatlas {

/// A path under $XDG_STATE_HOME or ~/.local/state that depends only on the arguments. Empty if neither is known.
std::filesystem::path default_checkpoint_path(const std::string& name_space, const SourceKey& key,
                                              const std::string& endpoint);

/// Empty if there is no such file. Throws std::runtime_error if it cannot be read.
std::string read_checkpoint_file(const std::filesystem::path& path);

/// Replaces the file in one step, and makes its folder if need be. Throws std::runtime_error.
void write_checkpoint_file(const std::filesystem::path& path, std::string_view bytes);

}  // namespace kvatlas
