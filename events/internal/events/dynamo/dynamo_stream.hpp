// Checks the event ids of one Dynamo worker rank for gaps and restarts. Lost events cannot be fetched again, so either
// one clears the rank's blocks. It is not thread-safe.
#pragma once

#include <map>

#include "events/dynamo/router_event.hpp"
#include "events/engine/engine_stream.hpp"

namespace kvatlas {

class DynamoStream {
 public:
  /// Plays the event into `sink`, after a clear if the worker has restarted or events were lost.
  void apply(const RouterEvent& event, EventSink& sink);

  /// Whether no event has been missed since the cache was last empty.
  bool complete() const { return complete_; }
  const StreamTotals& totals() const { return totals_; }
  const SkipCounts& skipped() const { return skipped_; }

 private:
  static constexpr std::size_t max_publishers = 16;

  void follow_ids(const RouterEvent& event, EventSink& sink);

  /// The latest event id of each publisher. A worker's host and disk tiers may have publishers of their own, which
  /// number their events separately.
  std::map<std::uint64_t, std::uint64_t> last_ids_;
  /// JSON events do not name their publisher. There, a restart whose first event was missed shows only as a drop in the
  /// ids of the device tier's events.
  std::uint64_t last_device_id_ = 0;
  bool complete_ = true;
  StreamTotals totals_;
  SkipCounts skipped_;
};

}  // namespace kvatlas
