// The state of one block manager. Slots and blocks share ownership of it, so that they may outlive the manager.
#pragma once

#include "fetcher.hpp"
#include "lender.hpp"
#include "offloader.hpp"
#include "read_ahead.hpp"

namespace kvatlas::blockmgr {

/// A block in a lower tier. While the node is pinned, `block` is not reused, even if the node has lost it.
struct LowerBlock {
  Tier tier = Tier::host;
  NodeId node = no_node;
  BlockId block = no_block;
};

/// Every method needs TierPools::mutex.
class Cache {
 public:
  Cache(const BlockManagerOptions& options, const Capacities& capacities, EventSink* events);

  const std::uint32_t block_size;
  /// Device block ids are below this, whoever manages them.
  const std::uint32_t device_id_limit;
  const PeerInfo peer_info;
  TierPools tiers;
  Courier courier;
  Offloader offloader;
  ReadAhead read_ahead;
  Fetcher fetcher;
  Lender lender;

  /// The nearest lower tier that can supply a block with this seal. It pins nothing, and `node` is no_node if none can.
  LowerBlock find_below(SequenceHash hash, Seal seal = {});

  /// TierPools::take() for the device, returning once the blocks may be written. It may unlock meanwhile.
  void take_device_blocks(Lock& lock, std::size_t count, std::vector<BlockId>& out);

  /// Loads each source into its device block, taking over the pins. `targets` is empty for the engine's own blocks.
  /// `done` is called as each job ends, with the position in `sources` of that job's first block.
  void onboard(std::span<const LowerBlock> sources, std::span<const NodeId> targets, std::span<const BlockId> blocks,
               const std::function<void(const Job&, std::size_t)>& done = {});

  void measure_disk(std::size_t blocks);

  /// Throws std::invalid_argument for an id that the device does not have.
  void check_device_blocks(std::span<const BlockId> blocks) const;

  bool drain(Lock& lock, std::chrono::milliseconds timeout);
  void reset(Lock& lock);
  /// Ends all transfers and events.
  void close(Lock& lock);
};

}  // namespace kvatlas::blockmgr
