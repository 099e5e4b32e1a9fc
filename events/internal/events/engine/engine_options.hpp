#pragma once

#include <cstdint>
#include <optional>

#include "events/engine/engine_description.hpp"

namespace kvatlas {

/// How to read one engine's events. Every format is understood whatever the kind.
struct EngineOptions {
  EngineKind kind = EngineKind::vllm;
  /// Tokens in a block; 0 to learn it from the events.
  std::uint32_t block_size = 0;
  /// Overrides the engine's description.
  std::optional<bool> count_copies;

  /// Whether two stores of a block need two removals. The sink of the events must be set up to match.
  bool counts_copies() const { return count_copies.value_or(description_of(kind).announces_each_copy); }

  friend bool operator==(const EngineOptions&, const EngineOptions&) = default;
};

}  // namespace kvatlas
