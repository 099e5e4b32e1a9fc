// What differs between vLLM, SGLang and TensorRT-LLM. Code asks an engine's description for a trait, and never asks
// which engine it is, so supporting another engine or version means editing engine_description.cpp.
#pragma once

#include <cstdint>
#include <string_view>

namespace kvatlas {

enum class EngineKind : std::uint8_t { vllm, sglang, trtllm };

struct EngineDescription {
  /// As flags and registrations spell it.
  std::string_view name;

  // Its events.
  /// It announces each physical copy of a block, so two stores need two removals.
  bool announces_each_copy = false;
  /// Its stores to lower tiers may carry only the name of a block that it stored on the device before.
  bool offloads_by_name = false;
  /// Every store carries the cache salt. Otherwise only a prompt's first block does.
  bool repeats_salt = false;
  /// An event's `ownership` names a store that the engine may not reach. Otherwise it names one of its own tiers.
  bool owners_are_remote = false;

  // Its HTTP server.
  std::string_view health_path = "/health";
  std::string_view models_path = "/v1/models";
  std::string_view tokenize_path = "/tokenize";
  /// Sends a request to one data-parallel rank.
  std::string_view rank_header = "x-data-parallel-rank";
};

const EngineDescription& description_of(EngineKind kind);

std::string_view to_string(EngineKind kind);
/// Throws std::invalid_argument, listing the names, for any other text.
EngineKind parse_engine_kind(std::string_view name);

}  // namespace kvatlas
