#include "base/environment.hpp"

#include <fmt/core.h>

#include <cstdlib>
#include <system_error>

#include "base/text_file.hpp"

namespace kvatlas {

std::string read_secret_file(const std::string& path) try {
  const auto text = read_text_file(path, 64 << 10);
  if (!text) throw std::runtime_error(fmt::format("{} is too large to be a secret", path));
  if (trimmed(*text).empty()) throw std::runtime_error(fmt::format("{} is empty; it should hold a secret", path));
  return std::string(trimmed(*text));
} catch (const std::system_error& error) {
  throw std::system_error(error.code(), "cannot read the secret in " + path);
}

std::string secret_from_environment(const std::string& variable) {
  const std::string path = environment_or(variable + "_FILE");
  return path.empty() ? environment_or(variable) : read_secret_file(path);
}

std::string environment_or(const std::string& variable, std::string fallback) {
  const char* value = std::getenv(variable.c_str());
  return value != nullptr && *value != '\0' ? value : std::move(fallback);
}

}  // namespace kvatlas
