// One request of an engine that keeps its own device cache, as vLLM does. The engine names the device blocks, and
// the manager runs the tiers below them.
//
// A model with sliding windows or recurrent layers has several cache groups, each with blocks of its own. The slot's
// chain is then that of a full-attention group, and a block of any other group is kept beside the chain's block in
// which it ends. Every block must take the same bytes on the device, as in vLLM, whose groups share one pool.
//
// One thread at a time may use a slot. Dropping it releases all that it pins; its transfers go on.
#pragma once

#include <kvatlas/blockmgr/seal.hpp>
#include <kvatlas/blockmgr/slot.hpp>

#include <optional>
#include <vector>

namespace kvatlas {

inline constexpr std::uint32_t max_cache_groups = 256;

/// A block of a cache group other than the chain's.
struct GroupBlock {
  std::uint32_t group = 0;
  /// The number of the request's tokens up to the block's end.
  std::size_t end = 0;
};

/// Blocks of the host tier, which stay as they are while a copy of `pins` lives.
struct HostLoan {
  std::vector<BlockId> blocks;
  std::shared_ptr<void> pins;
};

class OffloadSlot {
 public:
  OffloadSlot(OffloadSlot&& other) noexcept;
  OffloadSlot& operator=(OffloadSlot&& other) noexcept;
  ~OffloadSlot();

  /// Continues the request's chain of blocks.
  void append(std::span<const LocalHash> blocks);
  /// The same with a seal for each block, without which a block is never lent to a peer. Throws std::invalid_argument
  /// if the counts differ.
  void append(std::span<const LocalHash> blocks, std::span<const Seal> seals);
  /// For an engine that names consecutive blocks by their seals alone. Returns how many of the leading ones the lower
  /// tiers hold, and makes the chain the prefix that ends with the last of those. If some are missing, it first waits
  /// for the fetches that are under way. Throws std::invalid_argument unless the chain is empty.
  std::size_t find(std::span<const Seal> seals);
  /// Valid until the next change.
  std::span<const SequenceHash> hashes() const;

  /// The name of another group's block in the events. Throws std::invalid_argument if the chain does not reach it.
  SequenceHash hash_of(GroupBlock block) const;

  /// Whether a peer is sending blocks of the chain, so that the request had better wait before it looks for a hit.
  bool fetching() const;

  /// The nearest lower tier that holds each block from `first` on, up to `end` or a gap. It pins nothing.
  std::vector<Tier> locate(std::size_t first, std::size_t end) const;
  /// The same for blocks of other groups, gaps included.
  std::vector<std::optional<Tier>> locate(std::span<const GroupBlock> blocks) const;

  /// The blocks from `first` up to `end`, followed by `others`, that the lower tiers hold without a gap. They are
  /// pinned until the next match(), load() or release(). The hit's `tokens` counts only the chain.
  CacheHit match(std::size_t first, std::size_t end, std::span<const GroupBlock> others = {});

  /// Starts copying to the host tier what only the disk holds of the first `end` blocks and of `others`, for a request
  /// that has to wait anyway. What has not begun is given up by load(), lend(), store() and release().
  void read_ahead(std::size_t end, std::span<const GroupBlock> others = {});

  /// Starts loading the first matched blocks, one into each of `device_blocks`, which the engine must leave alone
  /// until loading() is false. Throws std::invalid_argument if fewer were matched, or if a load is under way.
  void load(std::span<const BlockId> device_blocks);
  /// As load(), but the engine makes the copies itself, with TierWorker::load_layers(). Throws std::invalid_argument
  /// unless the blocks were matched in the host tier.
  HostLoan lend(std::span<const BlockId> device_blocks);
  bool loading() const;
  /// Waits for the last load, and returns how many of its blocks arrived before the first that did not.
  std::size_t wait();

  /// Says that the blocks from `first` on are computed and lie in `device_blocks`, and queues them for the lower
  /// tiers. See BlockManager::reclaim(). Nothing is stored by a slot that was opened before a reset.
  void store(std::size_t first, std::span<const BlockId> device_blocks);

  /// The same for blocks of other groups. Store the chain's blocks first.
  void store(std::span<const GroupBlock> blocks, std::span<const BlockId> device_blocks);

  /// Waits until no block of the chain is on its way into a lower tier, whether from a peer, from read_ahead() or from
  /// store(). Returns false if the time passes first.
  bool wait_for_arrivals(std::chrono::milliseconds timeout);

  /// Unpins everything, and keeps the chain.
  void release();

 private:
  friend class BlockManager;
  class Impl;
  explicit OffloadSlot(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
