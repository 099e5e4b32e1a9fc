#pragma once

#include <string>

namespace kvatlas {

/// A file's text without its byte-order mark and surrounding white space.
/// Throws std::runtime_error if it is unreadable, empty or larger than 64 KiB.
std::string read_secret_file(const std::string& path);

/// The value of the environment variable, or the text of the file that VARIABLE_FILE names; empty if neither is set.
std::string secret_from_environment(const std::string& variable);

/// The value of an environment variable, or `fallback` if it is unset or empty.
std::string environment_or(const std::string& variable, std::string fallback = {});

}  // namespace kvatlas
