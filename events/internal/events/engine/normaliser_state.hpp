// What the normaliser remembers from one batch to the next.
#pragma once

#include <kvatlas/events/hashing.hpp>
#include <kvatlas/events/source.hpp>

#include <array>
#include <bitset>
#include <unordered_map>

#include "events/engine/resume_points.hpp"

namespace kvatlas {

struct NormaliserState {
  static constexpr std::size_t max_cache_groups = 256;
  static constexpr std::uint32_t max_group_blocks = 1024;
  static constexpr std::size_t max_keyed_blocks = std::size_t{1} << 22;

  /// A block whose hash includes an adapter, a cache salt or an image. vLLM sends the salt only with a prompt's first
  /// block, and a connector may send none of them with an offloaded block, so they are remembered to hash later events.
  struct KeyedBlock {
    HashSeed seed = HashSeed::plain;
    std::array<std::uint32_t, tier_count> copies{};
  };

  /// The largest block size that the engine has used on the device; 0 before its first store.
  std::uint32_t engine_block_size = 0;
  /// How many of the source's blocks each tier keeps under one hash.
  std::array<std::uint32_t, tier_count> group_blocks{1, 1, 1};

  /// Which of vLLM's KV cache groups use full attention. Removals do not say so, so it is learned from stores.
  std::bitset<max_cache_groups> full_attention_groups;
  std::bitset<max_cache_groups> other_groups;
  /// The one full-attention group whose stores are used. All such groups announce the same hashes, and a hit needs the
  /// block in all of them.
  std::optional<std::uint32_t> leading_group;

  /// Follows the sliding-window and Mamba groups.
  ResumePoints resume_points;

  std::unordered_map<BlockName, KeyedBlock> keyed_blocks;

  /// The latest that the engine announced. It repeats them, so checkpoints leave them out.
  Rates rates;
};

}  // namespace kvatlas
