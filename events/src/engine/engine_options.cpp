#include "events/engine/engine_options.hpp"

#include <fmt/core.h>

#include <array>
#include <stdexcept>

namespace kvatlas {

std::string_view to_string(EngineKind kind) {
  constexpr std::array<std::string_view, 3> names{"vllm", "sglang", "trtllm"};
  return names[static_cast<std::size_t>(kind)];
}

EngineKind parse_engine_kind(std::string_view name) {
  for (const EngineKind kind : {EngineKind::vllm, EngineKind::sglang, EngineKind::trtllm}) {
    if (name == to_string(kind)) return kind;
  }
  throw std::invalid_argument(fmt::format("the engine '{}' is unknown; use vllm, sglang or trtllm", name));
}

}  // namespace kvatlas
