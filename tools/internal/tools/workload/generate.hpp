// Made-up traffic: conversations that start at random, share system prompts and grow with each turn.
#pragma once

#include <string_view>

#include "tools/workload/trace.hpp"

namespace kvatlas {

/// Lengths, turns and pauses are means. The same shape always gives the same trace.
struct WorkloadShape {
  std::uint64_t seed = 1;
  std::size_t requests = 2000;
  double requests_per_s = 4;
  /// Conversations start in groups of this many, which share a document if `document_tokens` is set.
  std::uint32_t burst = 1;
  std::uint32_t document_tokens = 0;

  /// The k-th system prompt is used 1/k as often as the first.
  std::uint32_t system_prompts = 4;
  std::uint32_t system_tokens = 1024;
  double turns = 5;
  double pause_s = 30;
  std::uint32_t first_turn_tokens = 4000;
  std::uint32_t later_turn_tokens = 500;
  std::uint32_t output_tokens = 200;
  /// Prompts can part only at multiples of this many tokens.
  std::uint32_t id_tokens = trace_block_tokens;
};

Trace generate_trace(const WorkloadShape& shape);

/// A shape with a moderate load for this many workers of 8,000 prefill tokens a second. Throws std::invalid_argument,
/// listing the names.
WorkloadShape named_workload(std::string_view name, std::size_t workers);
std::vector<std::string> workload_names();

}  // namespace kvatlas
