#include "base/environment.hpp"

#include <fmt/core.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <stdexcept>

namespace kvatlas {

std::string read_secret_file(const std::string& path) {
  constexpr std::size_t max_bytes = 64 << 10;
  std::ifstream file(path, std::ios::binary);
  if (!file) throw std::runtime_error(fmt::format("cannot read the secret in {}: {}", path, std::strerror(errno)));
  std::string text(max_bytes + 1, '\0');
  file.read(text.data(), static_cast<std::streamsize>(text.size()));
  text.resize(static_cast<std::size_t>(file.gcount()));
  if (text.size() > max_bytes) throw std::runtime_error(fmt::format("{} is too large to be a secret", path));
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  constexpr const char* space = " \t\r\n";
  text.erase(text.find_last_not_of(space) + 1);
  text.erase(0, text.find_first_not_of(space));
  if (text.empty()) throw std::runtime_error(fmt::format("{} is empty; it should hold a secret", path));
  return text;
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
