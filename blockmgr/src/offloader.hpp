// Copies computed blocks to the host and disk tiers. Blocks go by priority and then in order of arrival, in batches.
//
// A queued block has a pending node in its target tier, so it is never queued twice. A device block is not reused until
// its copy to the host has ended, which takes microseconds, or has been given up. Nothing waits for the disk: a block
// that has been evicted from the tiers above before its turn is not written.
#pragma once

#include "chain.hpp"
#include "courier.hpp"
#include "use_filter.hpp"

#include <deque>

namespace kvatlas::blockmgr {

inline constexpr std::size_t max_queued_offloads = std::size_t{1} << 18;
inline constexpr std::size_t max_job_blocks = 256;
/// A write from the device to the disk cannot be given up, so these batches are small enough to wait for.
inline constexpr std::size_t max_direct_write_blocks = 16;
inline constexpr std::size_t max_offload_jobs = 4;
/// How long an engine's scheduler waits for copies to the host.
inline constexpr std::chrono::seconds engine_patience{1};

/// The last node of a request's chain in each lower tier, which the request pins. Those blocks then start to age when
/// the request ends, as its device blocks do.
using Trail = std::array<NodeId, tier_count>;
inline constexpr Trail no_trail{no_node, no_node, no_node};

/// Blocks that a request has used, and that the lower tiers may want.
struct Offer {
  Run run;
  /// Where the blocks lie on the device; empty if they are in host memory.
  std::span<const BlockId> device_blocks;
  Priority priority = 0;
  /// How many of the leading blocks this request has offered before. The disk filter does not count them again.
  std::size_t counted = 0;
};

/// Every method needs TierPools::mutex.
class Offloader {
 public:
  Offloader(TierPools& tiers, Courier& courier, std::uint32_t device_blocks, bool disk_filter);

  /// Queues the blocks that the lower tiers lack, and moves the trail to the last.
  void offer(const Offer& offer, Trail& trail);
  void release(Trail& trail);

  /// Returns once these device blocks may be overwritten. It may unlock meanwhile. After `patience`, it gives up their
  /// copies to the host, whose bytes are then thrown away.
  void reclaim(Lock& lock, std::span<const BlockId> device_blocks, std::optional<Duration> patience = {});

  bool idle() const { return lanes_[0].queued + lanes_[1].queued == 0; }
  bool writing_to_disk() const { return lanes_[1].jobs > 0; }
  void drop_queued();
  /// Starts the offloads that can start.
  void pump();
  /// Between pause() and resume(), offloads are queued but not started. Pauses may nest.
  void pause() { ++pauses_; }
  void resume();

 private:
  struct Queued {
    NodeId target;
    BlockId device_block;
    /// DeviceUse::version for this lane, when the block was queued.
    std::uint32_t device_version;
    Seal seal;
  };
  struct Lane {
    Tier tier;
    std::map<Priority, std::deque<Queued>, std::greater<>> queues;
    std::size_t queued = 0;
    std::size_t jobs = 0;
  };
  /// What one lane does with one device block.
  struct DeviceUse {
    /// Changes when the lane may no longer rely on the block's bytes.
    std::uint32_t version = 0;
    std::uint32_t readers = 0;
  };

  std::size_t admitted_to_disk(const Offer& offer);
  void enqueue(Lane& lane, const Offer& offer, std::size_t wanted, NodeId& trail);
  /// False if the lane's next block has to wait for its copy to the host.
  bool start_job(Lane& lane);
  Queued pop(Lane& lane);
  void drop_next(Lane& lane);
  DeviceUse& use_of(Tier lane, BlockId block) {
    return device_uses_[static_cast<std::size_t>(block)][lane == Tier::host ? 0 : 1];
  }

  TierPools& tiers_;
  Courier& courier_;
  std::array<Lane, 2> lanes_{Lane{Tier::host}, Lane{Tier::disk}};
  std::vector<std::array<DeviceUse, 2>> device_uses_;
  std::optional<UseFilter> filter_;
  std::size_t pauses_ = 0;
};

}  // namespace kvatlas::blockmgr
