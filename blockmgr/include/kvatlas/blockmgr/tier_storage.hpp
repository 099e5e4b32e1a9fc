// The bytes behind a block manager's tiers. The manager decides what goes where; a TierStorage carries it out.
// TierWorker does so in this process, and TierLeader through a TierWorker in each rank's process.
#pragma once

#include <kvatlas/blockmgr/block.hpp>
#include <kvatlas/blockmgr/seal.hpp>
#include <kvatlas/events/fetch.hpp>

#include <chrono>
#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace kvatlas {

namespace blockmgr {
class PeerPort;
}

/// Identifies a block by its parent's sequence hash and its own local hash.
struct BlockKey {
  std::optional<SequenceHash> parent;
  LocalHash local{};

  friend bool operator==(const BlockKey&, const BlockKey&) = default;
};

struct BlockCopy {
  BlockId from{};
  BlockId to{};
  BlockKey key;
  Seal seal;
};

/// An order from the disk to the disk only reads and checks its blocks.
struct CopyOrder {
  Tier from = Tier::device;
  Tier to = Tier::host;
  std::vector<BlockCopy> blocks;
  /// Set for a fetch, to a PeerInfo::address. That peer finds the blocks by their keys, in whichever tier, and they go
  /// to the host tier. None is written after `timeout`.
  std::string peer;
  std::chrono::microseconds timeout{};
};

struct CopyResult {
  /// The positions in CopyOrder::blocks that did not arrive.
  std::vector<std::uint32_t> failed;
  std::string error;
  /// Some of them were left out because the disk is nearly full.
  bool no_room = false;
  /// How long a read from a lower tier took, without its wait for earlier reads and for the compute stream. It is 0 if
  /// it was not measured.
  std::chrono::nanoseconds read_time{};
  /// For a fetch: why it stopped, and the seals of the blocks that arrived, which are the first ones.
  FetchOutcome outcome = FetchOutcome::cancelled;
  std::vector<Seal> seals;
};

/// A block that an earlier run left on disk.
struct SavedBlock {
  BlockId id{};
  BlockKey key;
  Seal seal;

  friend bool operator==(const SavedBlock&, const SavedBlock&) = default;
};

/// One manager at a time may use a storage, from several threads.
class TierStorage {
 public:
  virtual ~TierStorage() = default;

  /// The blocks that a tier can hold; 0 if it is absent.
  virtual std::uint32_t capacity(Tier tier) const = 0;

  /// What the disk holds, in the order in which it was written.
  virtual std::vector<SavedBlock> saved() = 0;

  /// Starts the copies, and calls `done` exactly once, from any thread, this one included. Does not throw.
  virtual void copy(CopyOrder order, std::function<void(CopyResult)> done) = 0;

  /// Forgets what the disk holds, durably. No copy to the disk may be under way. Throws std::runtime_error.
  virtual void clear() = 0;

  /// False while every copy would fail. The manager then neither matches in the lower tiers nor offloads.
  virtual bool usable() const { return true; }
  /// For the block manager. Null unless the storage has peers.
  virtual blockmgr::PeerPort* peers() { return nullptr; }
};

}  // namespace kvatlas
