// Chooses the block size of a simulation. Small blocks are exact, but each costs time and memory.

#include <algorithm>
#include <map>

#include "tools/sim/simulation.hpp"

namespace kvatlas::sim {
namespace {

/// A run takes about a second for this many blocks of prompts.
constexpr std::uint64_t quick_prompt_blocks = std::uint64_t{1} << 21;
/// A hit loses half a block on average, so with this many blocks in a prompt it loses a 64th of the prompt.
constexpr std::uint64_t enough_blocks_in_a_prompt = 32;

}  // namespace

std::uint32_t suitable_block_size(const Trace& trace, const Settings& settings) {
  std::map<std::uint32_t, std::uint64_t> tokens_by_size;
  std::uint64_t tokens = 0;
  for (const TraceRequest& request : trace) {
    const std::uint32_t size =
        request.block_size > 0 ? request.block_size : std::min(request.id_tokens, trace_block_tokens);
    tokens_by_size[size] += request.input_length;
    tokens += request.input_length;
  }
  Settings tried = settings;
  std::uint32_t& size = tried.block_size;
  size = std::ranges::max_element(tokens_by_size, {}, [](const auto& entry) { return entry.second; })->first;
  for (; 2 * size <= trace_block_tokens; size *= 2) {
    const bool is_slow = tokens / size > quick_prompt_blocks;
    const bool would_lose_little = tokens / trace.size() / (std::uint64_t{2} * size) >= enough_blocks_in_a_prompt;
    if (!(is_slow && would_lose_little) && cache_blocks(trace, tried) <= moderate_cache_blocks) break;
  }
  return size;
}

}  // namespace kvatlas::sim
