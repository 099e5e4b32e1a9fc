// Remembers the workers that have left, so that a fleet which has shrunk does not look whole. It is thread-safe.
//
// It notices a departure by comparing each report with the one before. Only the NATS feed knows of a goodbye, so this
// is also that feed's observer. A worker that comes back under the same key is no longer listed.
#pragma once

#include <mutex>

#include "service/monitor/report.hpp"

namespace kvatlas {

class Departures final : public SyncObserver {
 public:
  static constexpr Duration listed_for = std::chrono::minutes(30);
  /// Beyond this many ranks, the earliest are dropped.
  static constexpr std::size_t max_listed = 1024;

  /// The times after which the feeds forget a quiet ZMQ worker and a quiet Dynamo worker.
  Departures(Duration forget_after, Duration dynamo_forget_after)
      : forget_after_(forget_after), dynamo_forget_after_(dynamo_forget_after) {}

  /// Sets the report's departures. Reports must come in the order in which they were made.
  void fill(Report& report);

  void described(const CatalogSource&) override {}
  void applied(const CatalogSource&, const EventBatch&) override {}
  void gap(const CatalogSource&) override {}
  void replaced(const CatalogSource&) override {}
  void closed(const CatalogSource& source, bool said_goodbye) override;

 private:
  Departure depart(const FleetSource& source, Time now) const;

  const Duration forget_after_;
  const Duration dynamo_forget_after_;
  std::mutex mutex_;
  /// The fleet as of the last report.
  std::shared_ptr<const FleetView> view_;
  /// The goodbyes of sources that may still be in `view_`.
  std::set<SourceId> goodbyes_;
  /// The latest is first.
  std::vector<Departure> listed_;
};

}  // namespace kvatlas
