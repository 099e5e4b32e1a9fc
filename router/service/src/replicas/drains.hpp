// Decides which workers are drained, and keeps that in step with the peers.
//
// The fleet holds a mark for each key that was drained or undrained. Among replicas, the larger stamp wins.
//
//  1. A mark outlives its source, so that a drain holds while a relay restarts.
//  2. Names are reused, so a drain ends once its engine has gone. tidy() and the registry see to that.
//  3. A replica shares only the marks of the sources that it has. Removing a worker from one replica therefore does not
//     put it back into service on the others.
//  4. A mark whose source has been away for five minutes is forgotten.
//
// It is thread-safe, and runs on threads of its own.
#pragma once

#include "base/periodic_task.hpp"
#include "peers.hpp"
#include "replica_report.hpp"
#include "routing/handover.hpp"
#include "service/workers/worker_spec.hpp"

namespace kvatlas {

class Drains {
 public:
  struct Outcome {
    std::uint64_t stamp = 0;
    /// In flight at the worker, from every replica that could be counted.
    std::uint64_t active_requests = 0;
    /// Those of them that this replica sent.
    std::uint64_t own_requests = 0;
    /// Those whose blocks are still on their way to its siblings.
    std::uint64_t moving_conversations = 0;
    /// Peers that may have further requests there, because they timed out or answered with an error.
    std::vector<std::string> uncounted_peers;
  };

  /// The first three must outlive it. It asks the peers for their marks before it returns, so that a replica that has
  /// restarted never routes to a drained worker.
  Drains(Fleet& fleet, Selector& selector, Peers& peers, std::string replica, bool has_broker);

  /// Drains or undrains on this replica. `stamp` is that of an order that a peer passed on.
  /// Returns nothing if no source or mark matches.
  std::optional<Outcome> order(const WorkerFilter& filter, bool drained, std::optional<std::uint64_t> stamp);
  /// Posts the order to every peer, waits for them, and adds their requests to `outcome`. Call it on callers().
  void pass_on(std::string_view path, std::string_view body, Outcome& outcome) const;
  Executor& callers() { return callers_; }

  const std::string& replica() const { return replica_; }
  /// What GET /drains answers.
  std::string report() const;

 private:
  /// What was last seen of the source that a mark belongs to.
  struct Sighting {
    std::uint64_t stamp = 0;
    Time when;
    std::shared_ptr<CatalogSource> source;
    std::shared_ptr<const Server> server;
    std::string url;
    /// Whether the end of this source would mean that its engine has gone, and not only a relay.
    bool ends_with_engine = false;
  };

  void fetch_marks();
  /// Requires the mutex.
  void tidy();

  Fleet& fleet_;
  Selector& selector_;
  Peers& peers_;
  const std::string replica_;
  const bool has_broker_;
  Handover handover_{fleet_, selector_};
  std::mutex mutex_;
  std::map<SourceKey, Sighting> sightings_;

  static constexpr std::size_t max_waiting_orders = 1024;
  Executor callers_{"kvatlas-order", 8, max_waiting_orders};
  std::optional<PeriodicTask> tidier_;
  std::optional<PeriodicTask> fetcher_;
};

}  // namespace kvatlas
