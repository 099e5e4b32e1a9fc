// One attempt to fetch a snapshot. It asks for each chunk in turn, so that a slow subscriber is never overrun.
#pragma once

#include <map>

#include "base/time.hpp"
#include "events/wire.hpp"
#include "indexer/sync_options.hpp"

namespace kvatlas {

class Recovery {
 public:
  enum class Step : std::uint8_t { wait, ask, complete, failed };

  /// A live batch that came while the snapshot was on its way.
  struct HeldBatch {
    std::optional<wire::Proof> proof;
    std::string events;
  };

  Recovery(const wire::SnapshotRequest& first, const SyncOptions& options) : request_(first), options_(options) {}

  /// The request to send now.
  std::string ask(Time now);
  Step on_chunk(const wire::Message& chunk);
  Step on_batch(const wire::Message& batch);
  Step on_tick(Time now);

  bool expects(const wire::Message& chunk) const;
  const std::string& failure() const { return failure_; }

  /// The snapshot is whole once a call has returned Step::complete.
  EventBatch& snapshot() { return snapshot_; }
  const std::map<std::uint64_t, HeldBatch>& held() const { return held_; }

 private:
  Step fail(std::string reason);

  wire::SnapshotRequest request_;
  const SyncOptions& options_;
  Time asked_at_;
  int unanswered_ = 0;
  std::string failure_;

  EventBatch snapshot_;
  std::map<std::uint64_t, HeldBatch> held_;
  std::size_t held_bytes_ = 0;
};

}  // namespace kvatlas
