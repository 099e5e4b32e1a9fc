#include "events/engine/engine_description.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <stdexcept>

namespace kvatlas {
namespace {

/// In the order of EngineKind.
constexpr std::array descriptions{
    EngineDescription{.name = "vllm", .announces_each_copy = true, .offloads_by_name = true},
    EngineDescription{.name = "sglang", .repeats_salt = true, .owners_are_remote = true},
    EngineDescription{.name = "trtllm"},
};

}  // namespace

const EngineDescription& description_of(EngineKind kind) { return descriptions.at(static_cast<std::size_t>(kind)); }

std::string_view to_string(EngineKind kind) { return description_of(kind).name; }

EngineKind parse_engine_kind(std::string_view name) {
  const auto* found = std::ranges::find(descriptions, name, &EngineDescription::name);
  if (found != descriptions.end()) return static_cast<EngineKind>(found - descriptions.begin());
  throw std::invalid_argument(fmt::format("the engine '{}' is unknown; use vllm, sglang or trtllm", name));
}

}  // namespace kvatlas
