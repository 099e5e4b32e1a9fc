// The names that an engine's ZMQ topic can carry.
#pragma once

#include <optional>
#include <string_view>

namespace kvatlas {

struct NamedTopic {
  std::string_view worker;
  std::string_view model;
};

/// Reads llm-d's form, `kv@WORKER@MODEL`. The result points into `topic`.
inline std::optional<NamedTopic> parse_topic(std::string_view topic) {
  if (!topic.starts_with("kv@")) return std::nullopt;
  topic.remove_prefix(3);
  const std::size_t at = topic.find('@');
  if (at == 0 || at == std::string_view::npos || at + 1 == topic.size()) return std::nullopt;
  return NamedTopic{topic.substr(0, at), topic.substr(at + 1)};
}

}  // namespace kvatlas
