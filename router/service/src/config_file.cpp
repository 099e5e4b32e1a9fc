#include "service/config_file.hpp"

#include <fmt/core.h>
#include <toml++/toml.h>

#include <algorithm>
#include <system_error>

#include "base/text_file.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t max_config_bytes = 16 << 20;
constexpr std::size_t max_key_parts = 16;

[[noreturn]] void refuse(const std::string& path, const toml::source_region& where, std::string_view why) {
  throw std::invalid_argument(fmt::format("{}:{}: {}", path, where.begin.line, why));
}

/// Returns the place just after the TOML string that starts at `start`.
std::size_t end_of_string(std::string_view text, std::size_t start) {
  const char quote = text[start];
  const std::string delimiter(text.substr(start, 3) == std::string(3, quote) ? 3 : 1, quote);
  std::size_t at = start + delimiter.size();
  while (at < text.size() && !text.substr(at).starts_with(delimiter)) at += quote == '"' && text[at] == '\\' ? 2 : 1;
  // A string in triple quotes may itself end in quotes.
  return std::min(delimiter.size() == 1 ? at + 1 : text.find_first_not_of(quote, at), text.size());
}

/// toml++ limits how deeply values nest, but not dotted keys, and it recurses over the tables that those create.
void refuse_deep_keys(std::string_view text, const std::string& path) {
  std::size_t parts = 1;
  for (std::size_t at = 0; at < text.size();) {
    const char c = text[at];
    if (c == '=' || c == ',' || c == '\n') parts = 1;
    if (c == '.' && ++parts > max_key_parts) {
      const auto line = 1 + std::ranges::count(text.substr(0, at), '\n');
      throw std::invalid_argument(fmt::format("{}:{}: a key is nested more than {} deep", path, line, max_key_parts));
    }
    if (c == '"' || c == '\'') {
      at = end_of_string(text, at);
    } else {
      at = c == '#' ? text.find('\n', at) : at + 1;
    }
  }
}

std::string name_of(const toml::key& key) {
  std::string name(key.str());
  std::ranges::replace(name, '-', '_');
  return name;
}

std::string text_of(const toml::node& node, const std::string& name, const std::string& path) {
  if (const auto* text = node.as_string()) return text->get();
  if (const auto* number = node.as_integer()) return std::to_string(number->get());
  if (const auto* number = node.as_floating_point()) return fmt::format("{}", number->get());
  if (const auto* truth = node.as_boolean()) return truth->get() ? "true" : "false";
  if (node.is_table()) {
    refuse(path, node.source(),
           fmt::format("[{}] is not expected: settings stand at the top of the file, and each "
                       "entry of a list begins with [[two brackets]]",
                       name));
  }
  refuse(path, node.source(), fmt::format("{} must be a text, a number, true, false or an array of those", name));
}

void add_value(ConfigTable& table, const toml::key& key, const toml::node& node, const std::string& path) {
  const std::string name = name_of(key);
  ConfigValue value{.is_integer = node.is_integer(), .line = node.source().begin.line};
  if (const auto* array = node.as_array()) {
    for (const toml::node& element : *array) value.texts.push_back(text_of(element, name, path));
  } else {
    value.texts.push_back(text_of(node, name, path));
  }
  if (!table.emplace(name, std::move(value)).second) refuse(path, node.source(), name + " is set twice");
}

}  // namespace

std::string read_config_text(const std::string& path) try {
  if (auto text = read_text_file(path, max_config_bytes)) return std::move(*text);
  throw std::invalid_argument(fmt::format("{} is larger than 16 MiB", path));
} catch (const std::system_error& error) {
  throw std::invalid_argument(error.what());
}

ConfigFile parse_config(const std::string& text, const std::string& path) {
  refuse_deep_keys(text, path);
  toml::table root;
  try {
    root = toml::parse(text);
  } catch (const toml::parse_error& error) {
    refuse(path, error.source(), error.description());
  }
  ConfigFile config;
  for (const auto& [key, node] : root) {
    if (!node.is_array_of_tables()) {
      add_value(config.settings, key, node, path);
      continue;
    }
    for (const toml::node& element : *node.as_array()) {
      ConfigTable& table = config.tables[name_of(key)].emplace_back();
      for (const auto& [inner_key, inner_node] : *element.as_table()) add_value(table, inner_key, inner_node, path);
    }
  }
  return config;
}

}  // namespace kvatlas
