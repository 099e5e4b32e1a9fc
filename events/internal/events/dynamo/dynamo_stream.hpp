// Follows the event ids of one Dynamo worker rank. Nothing can be fetched again, so it only decides what to forget.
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

  /// A worker's lower tiers may have publishers of their own, and each counts for itself.
  std::map<std::uint64_t, std::uint64_t> last_ids_;
  /// In JSON those publishers have no ids, so only the device's count tells of a restart that did not begin at 0.
  std::uint64_t last_device_id_ = 0;
  bool complete_ = true;
  StreamTotals totals_;
  SkipCounts skipped_;
};

}  // namespace kvatlas
