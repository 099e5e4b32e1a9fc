// A TierWorker's side of a tensor-parallel group. It carries out the leader's commands on this rank's shard, and
// reports the results. Commands run on the link's thread, and copies end on the transfer engine's threads.
#pragma once

#include "link.hpp"
#include "messages.hpp"
#include "shard.hpp"

#include <condition_variable>
#include <map>

namespace kvatlas::blockmgr {

class Follower {
 public:
  Follower(Shard& shard, const TierWorkerOptions& options);
  /// Cancels the copies, and waits for them.
  ~Follower();

 private:
  struct Running {
    std::optional<gpu::Completion> transfer;
  };
  /// A new leader starts its ids afresh, so they may repeat.
  using Copies = std::multimap<std::uint64_t, std::shared_ptr<Running>>;

  void handle(std::string_view message);
  void start_copy(Command command);
  void cancel_copies();
  /// The caller holds the lock.
  void report(std::uint64_t answers = 0, CopyResult result = {}, std::vector<SavedBlock> saved = {});
  void complain(const std::string& problem);

  Shard& shard_;
  Report identity_;
  Link link_;
  std::mutex mutex_;
  std::condition_variable copy_ended_;
  Copies copies_;
  std::string last_complaint_;
};

}  // namespace kvatlas::blockmgr
