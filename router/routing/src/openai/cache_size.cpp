#include "routing/openai/cache_size.hpp"

#include <fmt/core.h>

#include <charconv>

namespace kvatlas {

std::uint64_t read_cache_size(std::string_view metrics, const EngineDescription& engine) {
  constexpr double max_tokens = 1e15;
  const std::size_t start = metrics.find(fmt::format("\n{}{{", engine.cache_size_metric));
  if (start == std::string_view::npos) return 0;
  std::string_view line = metrics.substr(start + 1);
  line = line.substr(0, line.find('\n'));

  const std::string before = engine.cache_size_label.empty() ? "} " : fmt::format("{}=\"", engine.cache_size_label);
  const std::size_t found = line.rfind(before);
  if (found == std::string_view::npos) return 0;
  double tokens = 0;
  std::from_chars(line.data() + found + before.size(), line.data() + line.size(), tokens);
  return tokens > 0 && tokens < max_tokens ? static_cast<std::uint64_t>(tokens) : 0;
}

}  // namespace kvatlas
