// The lookups and events that a trace causes in a fleet of vLLM-like caches, with the right answer to each lookup.
// Every benchmark plays this one stream.
#pragma once

#include <kvatlas/events/types.hpp>

#include <functional>
#include <optional>
#include <span>

#include "tools/workload/trace.hpp"

namespace kvatlas {

struct FleetShape {
  std::uint32_t block_size = 16;
  std::uint32_t workers = 64;
  std::uint32_t cache_blocks = 65536;
  /// Whether a request goes to the worker with its longest prefix, within a bound on imbalance, or to any.
  bool prefix_aware = false;
  /// The trace is played this many times, each with prompts that the others do not have.
  std::uint32_t copies = 1;
  /// Without tokens the stream has made-up hashes, and is much quicker to make.
  bool with_tokens = true;
};

/// One scheduler step's events: the evictions, then one store. A step prefills 8,192 tokens, or ends one output block.
struct EngineStep {
  /// Tail first. vLLM sends each as an event of its own.
  std::vector<BlockName> removed;
  std::optional<BlockName> parent;
  std::vector<StoredBlock> stored;
  /// The tokens of the stored blocks.
  std::span<const Token> tokens;
};

/// Valid only during the call that it is passed to.
struct PlayedRequest {
  std::span<const Token> prompt;
  std::span<const LocalHash> prompt_hashes;
  /// How many of the prompt's blocks each worker holds before this request.
  std::span<const std::uint32_t> expected_blocks;
  std::uint32_t worker;
  std::span<const EngineStep> steps;
};

/// Returns how many blocks the fleet holds at the end. The same arguments always give the same stream.
std::uint64_t play_requests(const Trace& trace, const FleetShape& shape,
                            const std::function<void(const PlayedRequest&)>& visit);

}  // namespace kvatlas
