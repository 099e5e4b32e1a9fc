// The storage of a tensor-parallel group. One block manager decides on the copies, and this leader sends them to a
// TierWorker in each rank's process. A copy succeeds once every rank has made it. Every method is thread-safe.
#pragma once

#include <kvatlas/blockmgr/tier_storage.hpp>

#include <chrono>

namespace kvatlas {

inline constexpr std::uint32_t max_ranks = 1024;

struct TierLeaderOptions {
  /// Where the workers connect: ipc://PATH or tcp://HOST:PORT. Whoever can reach it is trusted.
  std::string address;
  std::uint32_t ranks = 1;
  /// Workers of another group are turned away.
  std::string group;
  /// How long the constructor waits for all workers to connect.
  std::chrono::milliseconds start_timeout = std::chrono::minutes(10);
  /// How long a copy may take. A rank must begin it within half of this time.
  std::chrono::milliseconds timeout = std::chrono::seconds(30);
  /// Called ten times a second while the constructor waits for workers. It may throw, to give up.
  std::function<void()> while_waiting;
};

class TierLeader final : public TierStorage {
 public:
  /// Waits for the workers. Throws std::invalid_argument for bad options, and std::runtime_error if the address is
  /// taken or a rank does not appear.
  explicit TierLeader(const TierLeaderOptions& options);
  /// Copies that are under way fail.
  ~TierLeader() override;

  /// The smallest capacity among the ranks.
  std::uint32_t capacity(Tier tier) const override;
  /// The blocks that every rank has on disk.
  std::vector<SavedBlock> saved() override;
  void copy(CopyOrder order, std::function<void(CopyResult)> done) override;
  void clear() override;
  /// Becomes false when a rank misses a deadline or falls silent, and true once it reports that no late copy is left.
  bool usable() const override;
  blockmgr::PeerPort* peers() override;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
