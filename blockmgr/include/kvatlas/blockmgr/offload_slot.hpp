// One request of an engine that keeps its own device cache, as vLLM does. The engine names the device blocks, and
// the manager runs the tiers below them.
//
// One thread at a time may use a slot. Dropping it releases all that it pins; its transfers go on.
#pragma once

#include <kvatlas/blockmgr/slot.hpp>

namespace kvatlas {

class OffloadSlot {
 public:
  OffloadSlot(OffloadSlot&& other) noexcept;
  OffloadSlot& operator=(OffloadSlot&& other) noexcept;
  ~OffloadSlot();

  /// Continues the request's chain of blocks.
  void append(std::span<const LocalHash> blocks);
  /// Valid until the next change.
  std::span<const SequenceHash> hashes() const;

  /// The blocks from `first` up to `end` that the lower tiers hold without a gap. They are pinned until the
  /// next match(), load() or release().
  CacheHit match(std::size_t first, std::size_t end);

  /// Starts loading the first matched blocks, one into each of `device_blocks`, which the engine must leave alone
  /// until loading() is false. Throws std::invalid_argument if fewer were matched, or if a load is under way.
  void load(std::span<const BlockId> device_blocks);
  bool loading() const;
  /// Waits for the last load, and returns how many of its blocks arrived before the first that did not.
  std::size_t wait();

  /// Says that the blocks from `first` on are computed and lie in `device_blocks`, and queues them for the lower
  /// tiers. See BlockManager::reclaim(). Nothing is stored by a slot that was opened before a reset.
  void store(std::size_t first, std::span<const BlockId> device_blocks);

  /// Unpins everything, and keeps the chain.
  void release();

 private:
  friend class BlockManager;
  class Impl;
  explicit OffloadSlot(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
