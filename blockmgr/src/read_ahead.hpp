// Copies blocks from the disk to the host tier for requests that are still waiting, in order of arrival.
//
// Only a few blocks are read at a time. So when a request's turn comes and the rest of its reads are cancelled, little
// is read twice, and a load that somebody is waiting for never queues behind much.
#pragma once

#include "offloader.hpp"

namespace kvatlas::blockmgr {

inline constexpr std::size_t read_ahead_job_blocks = 8;
inline constexpr std::size_t max_read_ahead_jobs = 2;

/// Every method needs TierPools::mutex.
class ReadAhead {
 public:
  ReadAhead(TierPools& tiers, Courier& courier, Offloader& offloader)
      : tiers_(tiers), courier_(courier), offloader_(offloader) {}

  /// Queues the blocks that only the disk holds. `run` starts a chain. The queue holds as many blocks as the host tier.
  void add(const void* owner, const Run& run, std::span<const Leaf> leaves, Priority priority);
  void cancel(const void* owner);
  void cancel_all();
  bool idle() const { return queue_.empty() && jobs_ == 0; }

 private:
  /// Both nodes are pinned. The target is not pending until its job starts, so an offload may get there first.
  struct Queued {
    const void* owner;
    NodeId source;
    NodeId target;
  };

  void enqueue(const void* owner, NodeId target);
  void drop(const Queued& queued);
  void pump();

  TierPools& tiers_;
  Courier& courier_;
  Offloader& offloader_;
  std::deque<Queued> queue_;
  std::size_t jobs_ = 0;
  bool pumping_ = false;
};

}  // namespace kvatlas::blockmgr
