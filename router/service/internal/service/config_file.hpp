// A service's TOML file, as plain text values. Hyphens in its keys read as underscores.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

namespace kvatlas {

struct ConfigValue {
  /// One text, or one for each element of an array.
  std::vector<std::string> texts;
  bool is_integer = false;
  std::uint32_t line = 0;
};

using ConfigTable = std::map<std::string, ConfigValue>;

struct ConfigFile {
  ConfigTable settings;
  /// The arrays of tables, such as [[workers]].
  std::map<std::string, std::vector<ConfigTable>> tables;
};

/// Throws std::invalid_argument if the file is unreadable or larger than 16 MiB.
std::string read_config_text(const std::string& path);

/// Throws std::invalid_argument, naming `path` and the line.
ConfigFile parse_config(const std::string& text, const std::string& path);

}  // namespace kvatlas
