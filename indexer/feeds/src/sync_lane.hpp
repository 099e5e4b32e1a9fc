// One thread of the NATS feed, with the Sync and the waiting messages of the publishers that belong to it.
// Every method is thread-safe.
#pragma once

#include <condition_variable>

#include "base/executor.hpp"
#include "fair_inbox.hpp"
#include "indexer/sync.hpp"

namespace kvatlas {

class SyncLane {
 public:
  /// Says whether the broker answers.
  using BrokerAnswers = std::function<bool(Time now)>;

  /// `options.threads` is the number of lanes, which share the limits.
  SyncLane(Catalog& catalog, const SyncOptions& options, Sync::Ask ask, SyncObserver* observer,
           BrokerAnswers broker_answers);

  void start();
  /// What has arrived is still applied, so that a recorder loses nothing.
  void stop();

  /// What is dropped for lack of room shows as a gap.
  void receive(std::string_view sender, std::string_view message);
  void remove(const SourceKey& key);
  void readmit(const SourceKey& key);

  struct Status {
    /// Once every publisher had had time for a heartbeat, there was a moment with no snapshot under way.
    bool first_sync_done = false;
    bool broker_answers = false;
    SyncTotals totals;
  };
  Status status() const;

 private:
  void run();
  // These two need sync_mutex_.
  void apply(std::string_view message, Time now);
  void tick(Time now);

  const BrokerAnswers broker_answers_;

  std::mutex sync_mutex_;  // taken before mutex_
  Sync sync_;
  Time roll_call_ends_;
  Time last_applied_;

  mutable std::mutex mutex_;
  std::condition_variable arrived_;
  FairInbox inbox_;
  Status status_;  // it is written under both locks
  bool stopping_ = false;

  Executor thread_{"kvatlas-sync", 1, 1};
};

}  // namespace kvatlas
