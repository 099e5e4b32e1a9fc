// What differs between vLLM, SGLang and TensorRT-LLM. Code asks an engine's description for a trait, and never asks
// which engine it is, so supporting another engine or version means editing engine_description.cpp.
#pragma once

#include <cstdint>
#include <string_view>

namespace kvatlas {

enum class EngineKind : std::uint8_t { vllm, sglang, trtllm, vllm_rust };

/// How a proxy gets one worker to compute a prompt for another. docs/prefill-decode.md has both protocols.
enum class Pairing : std::uint8_t {
  none,
  /// The prefill worker's reply says where the KV is, and that goes to the decode worker. Both can also serve alone.
  in_turn,
  /// Both get the request at once, with the place where they meet. Neither can serve alone.
  at_once,
};

struct EngineDescription {
  /// As flags and registrations spell it.
  std::string_view name;

  // Its events.
  /// It announces each physical copy of a block, so two stores need two removals.
  bool announces_each_copy = false;
  /// Its stores to lower tiers may carry only the name of a block that it stored on the device before.
  bool offloads_by_name = false;
  /// It also brings blocks back to the device by their names alone.
  bool onboards_by_name = false;
  /// Its AllBlocksCleared event is about the device, and its connectors may keep their blocks.
  bool clears_only_device = false;
  /// Every store carries the cache salt. Otherwise only a prompt's first block does.
  bool repeats_salt = false;
  /// An event's `ownership` names a store that the engine may not reach. Otherwise it names one of its own tiers.
  bool owners_are_remote = false;

  // Its HTTP server.
  /// The `owned_by` of its model cards, by which a server's engine is recognised.
  std::string_view owner;
  std::string_view health_path = "/health";
  /// A health check gets at least this many seconds, because a healthy engine may take that long.
  int least_health_timeout_s = 0;
  /// Answers {"is_sleeping": true} while the engine has given its memory up; empty if it has no such route.
  std::string_view sleep_path;
  std::string_view models_path = "/v1/models";
  /// The series in its /metrics that gives the tokens in each rank's device cache, and the label that holds the number,
  /// unless the sample's value does.
  std::string_view cache_size_metric;
  std::string_view cache_size_label;
  /// It hands its events out there, to one reader; empty if it has no such route.
  std::string_view events_path;
  /// It has no /tokenize, so all tokens come from its render routes.
  bool only_renders = false;
  /// How to turn its render routes on.
  std::string_view render_remedy = "vLLM needs --enable-scale-out for it";
  /// Sends a request to one data-parallel rank.
  std::string_view rank_header = "x-data-parallel-rank";
  /// That header counts from 0 behind each URL. Otherwise it takes the rank that the events carry.
  bool counts_ranks_locally = false;
  /// A request selects an adapter as "model:adapter" or in `lora_path`. Otherwise it names the adapter as its model.
  bool adapter_is_suffix = false;
  /// It refuses a request for a model that it does not list.
  bool checks_model_name = false;
  /// Its /tokenize reads less of a chat than its chat route does: no `tool_choice` and no `reasoning_content`.
  bool tokenize_reads_less = false;
  /// It honours `truncate_prompt_tokens`, though not in /tokenize.
  bool truncates_prompts = false;
  /// In /v1/messages it drops system text that starts with "x-anthropic-billing-header".
  bool drops_billing_header = false;
  Pairing pairing = Pairing::none;
};

const EngineDescription& description_of(EngineKind kind);

/// Null if no engine is known to use that `owned_by`.
const EngineDescription* description_of_owner(std::string_view owner);

std::string_view to_string(EngineKind kind);
/// Throws std::invalid_argument, listing the names, for any other text.
EngineKind parse_engine_kind(std::string_view name);

}  // namespace kvatlas
