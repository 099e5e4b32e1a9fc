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
  /// Asks the leader to pin blocks for a peer, and waits for its answer.
  Loan borrow(std::span<const SequenceHash> hashes);
  void take_loan(Command command);
  /// The caller of these two holds the lock.
  Report state() const;
  void report(std::uint64_t answers = 0, CopyResult result = {}, std::vector<SavedBlock> saved = {});
  void complain(const std::string& problem);

  Shard& shard_;
  Report identity_;
  Link link_;
  std::mutex mutex_;
  std::condition_variable changed_;
  Copies copies_;
  /// By number. Each is empty until the leader has answered.
  std::map<std::uint64_t, std::optional<Loan>> loans_;
  std::uint64_t last_loan_ = 0;
  std::string last_complaint_;
};

}  // namespace kvatlas::blockmgr
