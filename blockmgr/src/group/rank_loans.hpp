// The leader's part in lending. A peer asks a rank for blocks, but only the block manager beside the leader knows where
// they lie. So the rank asks the leader, which holds the pins until the rank no longer reports the loan.
#pragma once

#include <condition_variable>
#include <map>
#include <mutex>

#include "messages.hpp"

namespace kvatlas::blockmgr {

/// It is thread-safe.
class RankLoans {
 public:
  /// Ends the loans that the report's rank has done with, and returns the answer if it asks for a new one.
  std::optional<Command> update(const Report& report);
  /// As PeerPort::lend_through(), except that it waits only so long for a rank that may be dead.
  void lend_through(Lend lend);

 private:
  std::mutex mutex_;  // taken before the block manager's
  std::condition_variable changed_;
  Lend lend_;
  /// By rank and number.
  std::map<std::pair<std::uint32_t, std::uint64_t>, std::shared_ptr<void>> pins_;
};

}  // namespace kvatlas::blockmgr
