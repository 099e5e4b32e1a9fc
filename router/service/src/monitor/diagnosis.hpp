// Turns a report's figures into problems, each with its cause and remedy. It does no I/O and reads no clock.
#pragma once

#include "service/monitor/report.hpp"

namespace kvatlas {

/// It remembers when counters last rose, so that a fault which has passed is no longer reported. Not thread-safe.
class Diagnosis {
 public:
  /// Adds to the problems of the report and of its sources, and sets `feed_cut`.
  void examine(Report& report);

 private:
  /// A running total that is watched.
  class Counter {
   public:
    /// Whether it has risen in the last minute.
    bool rose_lately(std::uint64_t value, Time now);

   private:
    std::uint64_t value_ = 0;
    std::optional<Time> rose_;
  };

  struct History {
    Counter undecodable;
    Counter skipped;
    Counter dropped_orphans;
    Counter failed_recoveries;
    Counter unreported_hits;
    /// The batches as of the last look, and the traffic when their number last changed.
    std::uint64_t batches = 0;
    Traffic traffic_at_batch;
    /// Since when requests have been served that should have brought a batch.
    std::optional<Time> batch_due;
  };

  static void examine_link(SourceReport& source, History& history, const Report& report);
  static void examine_events(SourceReport& source, History& history, Time now);
  static void examine_hits(SourceReport& source, History& history, Time now);
  void examine_brokers(Report& report);
  void examine_queue(Report& report);

  std::map<SourceId, History> histories_;
  std::map<std::string_view, std::array<Counter, 2>> broker_counters_;
  Counter left_queue_early_;
};

}  // namespace kvatlas
