// Handles to single blocks. Ownership shows in the types: a MutableBlock has one owner, who may write it; once it is
// registered it becomes a Block, which is shared and read-only. A handle may outlive its manager.
#pragma once

#include <kvatlas/events/types.hpp>

#include <memory>

namespace kvatlas {

namespace blockmgr {
class Cache;
enum class NodeId : std::uint32_t;
}  // namespace blockmgr

/// A block's position in its tier's memory, counted from 0.
enum class BlockId : std::uint32_t {};

inline constexpr std::uint32_t max_tier_blocks = 1U << 28;

/// Blocks of higher priority are evicted later and offloaded sooner. A block keeps the highest priority it has had.
using Priority = std::int32_t;

/// A block that nobody else can see. Dropping it makes it free again.
class MutableBlock {
 public:
  MutableBlock(MutableBlock&& other) noexcept = default;
  MutableBlock& operator=(MutableBlock&& other) noexcept;
  ~MutableBlock();

  Tier tier() const { return tier_; }
  BlockId id() const { return id_; }

 private:
  friend class BlockManager;
  MutableBlock(std::shared_ptr<blockmgr::Cache> cache, Tier tier, BlockId id, std::uint64_t generation);

  std::shared_ptr<blockmgr::Cache> cache_;
  Tier tier_;
  BlockId id_;
  /// How many times the manager had been reset when this block was allocated.
  std::uint64_t generation_;
};

/// A registered block. Neither it nor the blocks before it are evicted while a copy of the handle lives; afterwards
/// it stays cached until its room is needed.
class Block {
 public:
  Block(const Block& other);
  Block(Block&& other) noexcept = default;
  Block& operator=(Block other) noexcept;
  ~Block();

  Tier tier() const { return tier_; }
  BlockId id() const { return id_; }
  SequenceHash hash() const { return hash_; }

 private:
  friend class BlockManager;
  /// Pins the node. The caller holds the cache's lock.
  Block(std::shared_ptr<blockmgr::Cache> cache, Tier tier, blockmgr::NodeId node);

  std::shared_ptr<blockmgr::Cache> cache_;
  Tier tier_;
  blockmgr::NodeId node_;
  BlockId id_;
  SequenceHash hash_;
};

}  // namespace kvatlas
