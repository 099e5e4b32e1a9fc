// Shares this replica's load and drain marks with the others over NATS, and takes in theirs.
//
// Each report holds the whole state, so a lost one needs no repair, and a dead replica's load simply grows too old.
// It is thread-safe and runs on threads of its own.
#pragma once

#include "base/periodic_task.hpp"
#include "replica_report.hpp"
#include "routing/select/selector.hpp"
#include "transport/nats_connection.hpp"

namespace kvatlas {

class ReplicaLink {
 public:
  struct Status {
    /// Those heard in the last few seconds.
    std::size_t other_replicas = 0;
    std::uint64_t undecodable = 0;
    std::string last_error;
  };

  /// The fleet and the selector must outlive it. Throws std::invalid_argument for bad options.
  ReplicaLink(Fleet& fleet, Selector& selector, const NatsOptions& nats, std::string name);
  /// Tells the others that this replica's load is gone.
  ~ReplicaLink();

  Status status() const;

 private:
  void report_when_due();
  std::vector<ReplicaReport::Entry> gather() const;
  void send(const std::vector<ReplicaReport::Entry>& entries);
  void receive(std::string_view bytes);

  Fleet& fleet_;
  Selector& selector_;
  const std::string name_;
  const std::string subject_;

  mutable std::mutex mutex_;
  std::map<std::string, Time> heard_;
  Status status_;
  /// A replica that has just started should not have to wait for the next repeat to learn the drain marks.
  std::atomic<bool> newcomer_{false};

  // These belong to the thread.
  std::vector<ReplicaReport::Entry> sent_;
  Time sent_at_;
  std::uint32_t sent_parts_ = 0;

  NatsConnection connection_;
  std::optional<PeriodicTask> reporter_;
};

}  // namespace kvatlas
