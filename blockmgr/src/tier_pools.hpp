// The block pools of all three tiers, with the block manager's only mutex.
//
// Changes that store or evict blocks go through this class, which announces them. It emits each event while the mutex
// is held, so events are in the same order as the changes.
#pragma once

#include <kvatlas/blockmgr/block_manager.hpp>
#include <kvatlas/blockmgr/tier_storage.hpp>

#include "block_pool.hpp"
#include "seal_table.hpp"

#include <condition_variable>
#include <mutex>

namespace kvatlas::blockmgr {

using Lock = std::unique_lock<std::mutex>;
using Capacities = std::array<std::uint32_t, tier_count>;

constexpr std::size_t index_of(Tier tier) { return static_cast<std::size_t>(tier); }
constexpr const char* tier_name(Tier tier) { return std::array{"device", "host", "disk"}[index_of(tier)]; }

/// Every method needs `mutex`.
class TierPools {
 public:
  TierPools(const Capacities& capacities, EventSink* events, bool has_peers);

  std::mutex mutex;
  /// Signalled when blocks are released and when copies end.
  std::condition_variable changed;
  /// Blocks that slots have asked for, hits included.
  std::uint64_t requested_blocks = 0;
  PeerStats peer_stats;

  BlockPool& pool(Tier tier) { return pools_[index_of(tier)]; }
  TierStats& counters(Tier tier) { return counters_[index_of(tier)]; }
  TierStats stats(Tier tier) const;
  BlockKey key(Tier tier, NodeId id) const;
  /// Only a manager with peers works out seals by itself. This one method needs no lock.
  bool has_peers() const { return has_peers_; }
  Seal seal(Tier tier, BlockId block) const { return seals_[index_of(tier)].of(block); }
  /// The node that holds the block with this seal, or no_node.
  NodeId find_sealed(Tier tier, Seal wanted) const;
  /// Whether a request whose own seal is `wanted` may use this block. A refusal is counted.
  bool admits(Tier tier, BlockId block, Seal wanted) {
    const bool differs = wanted && seal(tier, block) && seal(tier, block) != wanted;
    peer_stats.collisions += differs;
    return !differs;
  }

  /// How many times the manager has been reset.
  std::uint64_t generation() const { return generation_; }

  /// BlockPool::take(), announcing the evictions.
  void take(Tier tier, std::size_t count, std::vector<BlockId>& out);

  /// Gives a pinned node its block, or frees the block if the node has one. Call flush() before unlocking: blocks that
  /// follow each other gather into one event.
  void fill(Tier tier, NodeId id, BlockId block, Seal seal);
  void flush();

  /// Records that a pinned node's bytes could not be read, so that the block misses from now on.
  void lose(Tier tier, NodeId id);

  /// Registers what an earlier run left on disk, except blocks whose ancestors are missing.
  void restore(std::span<const SavedBlock> saved);

  void clear();
  void stop_events() { events_ = nullptr; }

 private:
  std::array<BlockPool, tier_count> pools_;
  const bool has_peers_;
  std::array<SealTable, tier_count> seals_;
  std::array<TierStats, tier_count> counters_;
  std::uint64_t generation_ = 0;
  EventSink* events_;

  std::vector<StoredBlock> chain_;
  Tier chain_tier_ = Tier::device;
  std::optional<BlockName> chain_parent_;
  NodeId chain_tail_ = no_node;
};

}  // namespace kvatlas::blockmgr
