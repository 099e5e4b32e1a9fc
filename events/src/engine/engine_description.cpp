#include "events/engine/engine_description.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <stdexcept>

namespace kvatlas {
namespace {

constexpr EngineDescription vllm{.name = "vllm",
                                 .announces_each_copy = true,
                                 .offloads_by_name = true,
                                 .clears_only_device = true,
                                 .owner = "vllm",
                                 .sleep_path = "/is_sleeping",
                                 .cache_size_metric = "vllm:cache_config_info",
                                 .cache_size_label = "kv_cache_size_tokens",
                                 .counts_ranks_locally = true,
                                 .checks_model_name = true,
                                 .tokenize_reads_less = true,
                                 .truncates_prompts = true,
                                 .drops_billing_header = true,
                                 .pairing = Pairing::in_turn};

/// The same engine behind its Rust front end. It is recognised by its model cards, and has no name of its own.
constexpr EngineDescription vllm_rust = [] {
  EngineDescription rust = vllm;
  rust.owner = "vllm-frontend-rs";
  rust.counts_ranks_locally = false;
  rust.tokenize_reads_less = false;
  return rust;
}();

/// Its health check generates a token, and waits up to 20 s for that behind a long step.
constexpr EngineDescription sglang{.name = "sglang",
                                   .repeats_salt = true,
                                   .owners_are_remote = true,
                                   .owner = "sglang",
                                   .least_health_timeout_s = 25,
                                   .cache_size_metric = "sglang:max_total_num_tokens",
                                   .adapter_is_suffix = true,
                                   .pairing = Pairing::at_once};

constexpr EngineDescription trtllm{.name = "trtllm",
                                   .onboards_by_name = true,
                                   .owner = "tensorrt_llm",
                                   .events_path = "/kv_cache_events",
                                   .only_renders = true,
                                   .render_remedy = "Start TensorRT-LLM with TRTLLM_ENABLE_RENDER_ENDPOINTS=1"};

/// In the order of EngineKind.
constexpr std::array descriptions{vllm, sglang, trtllm, vllm_rust};

}  // namespace

const EngineDescription& description_of(EngineKind kind) { return descriptions.at(static_cast<std::size_t>(kind)); }

const EngineDescription* description_of_owner(std::string_view owner) {
  const auto* found = std::ranges::find(descriptions, owner, &EngineDescription::owner);
  return found == descriptions.end() ? nullptr : found;
}

std::string_view to_string(EngineKind kind) { return description_of(kind).name; }

EngineKind parse_engine_kind(std::string_view name) {
  const auto* found = std::ranges::find(descriptions, name, &EngineDescription::name);
  if (found != descriptions.end()) return static_cast<EngineKind>(found - descriptions.begin());
  throw std::invalid_argument(fmt::format("the engine '{}' is unknown; use vllm, sglang or trtllm", name));
}

}  // namespace kvatlas
