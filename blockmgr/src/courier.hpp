// Carries out copies between tiers, and records their outcome in the block pools.
//
// The thread that needs a copy queues it while holding TierPools::mutex. The courier's own thread then hands it to the
// storage, so that no engine thread waits for a driver or a socket. Without a storage, copies complete at once.
#pragma once

#include "base/executor.hpp"
#include "base/time.hpp"
#include "growth_limit.hpp"
#include "tier_pools.hpp"

namespace kvatlas::blockmgr {

/// One block's move. Each node that it names is pinned for it.
struct Copy {
  NodeId source = no_node;
  /// A pending node, or no_node for a device block that the engine manages.
  NodeId target = no_node;
  BlockId from = no_block;
  BlockId to = no_block;
  /// Set it for a block that comes from the device. The courier fills it in for the others.
  Seal seal;
  bool arrived = false;
};

/// A batch of copies from one tier to another.
struct Job {
  Tier from = Tier::device;
  Tier to = Tier::device;
  std::vector<Copy> copies;
  /// Called under the lock, once the pools show the outcome.
  std::function<void(const Job&)> done;
  /// If set, it says whether the source of the copy at a position stayed as it was. If not, that copy is discarded.
  std::function<bool(std::size_t)> source_intact;

  /// Set for a fetch, whose copies have no source here: the peer's address, the deadline, and how it ended.
  std::string peer;
  Time deadline;
  FetchOutcome outcome = FetchOutcome::cancelled;

  bool is_fetch() const { return !peer.empty(); }
  /// Whether it reads one of this manager's lower tiers.
  bool is_read() const { return to <= from && !is_fetch(); }
};

/// Every method needs TierPools::mutex.
class Courier {
 public:
  Courier(TierPools& tiers, std::shared_ptr<TierStorage> storage) : tiers_(tiers), storage_(std::move(storage)) {}
  /// Closes it, if that has not been done. The caller does not hold the lock.
  ~Courier();

  /// Whether copies can succeed now.
  bool usable() const { return !closed_ && (!storage_ || storage_->usable()); }
  std::size_t jobs_under_way() const { return jobs_under_way_; }
  const std::shared_ptr<TierStorage>& storage() const { return storage_; }

  const ReadStats& read_stats(Tier tier) const { return reads_.at(index_of(tier)); }

  void send(Job job);

  /// Waits for every job, and lets go of the storage. Later jobs fail.
  void close(Lock& lock);

 private:
  /// Runs on the courier's thread, and takes the lock itself.
  void start(std::shared_ptr<Job> job);
  void finish(Job& job, const CopyResult& result);
  void count(const Job& job, const CopyResult& result);
  void report(const Job& job, const CopyResult& result);
  void limit_growth(const Job& job, const CopyResult& result);

  TierPools& tiers_;
  std::shared_ptr<TierStorage> storage_;
  std::size_t jobs_under_way_ = 0;
  std::array<ReadStats, tier_count> reads_{};
  bool closed_ = false;
  Time quiet_until_;
  GrowthLimit growth_limit_;
  Executor thread_{"kvatlas-copy", 1, max_tier_blocks};
};

}  // namespace kvatlas::blockmgr
