#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace kvatlas {

enum class EngineKind : std::uint8_t { vllm, sglang, trtllm };

std::string_view to_string(EngineKind kind);
/// Throws std::invalid_argument, listing the names, for any other text.
EngineKind parse_engine_kind(std::string_view name);

/// How to read one engine's events. Every format is understood whatever the kind.
struct EngineOptions {
  EngineKind kind = EngineKind::vllm;
  /// Tokens in a block; 0 to learn it from the events.
  std::uint32_t block_size = 0;
  /// Overrides counts_copies(), which by default holds for vLLM alone.
  std::optional<bool> count_copies;

  /// Whether two stores of a block need two removals. The sink of the events must be set up to match.
  bool counts_copies() const { return count_copies.value_or(kind == EngineKind::vllm); }

  friend bool operator==(const EngineOptions&, const EngineOptions&) = default;
};

}  // namespace kvatlas
