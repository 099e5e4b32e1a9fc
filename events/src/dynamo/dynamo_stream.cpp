#include "events/dynamo/dynamo_stream.hpp"

#include <fmt/core.h>

namespace kvatlas {

void DynamoStream::follow_ids(const RouterEvent& event, EventSink& sink) {
  const auto last = last_ids_.find(event.publisher_id.value_or(0));
  const bool known = last != last_ids_.end();
  const bool on_device = event.tier == Tier::device;
  // A publisher may count from 1, or its first events may be lost. A small step back is only a late event.
  const bool fell_far = !event.publisher_id && on_device && event.event_id < last_device_id_ - last_device_id_ / 2;
  const bool restarted =
      known ? fell_far || (event.first && last->second > event.event_id) : !last_ids_.empty() && on_device;
  if (restarted) last_device_id_ = 0;
  if (on_device) last_device_id_ = event.event_id;
  if (restarted) {
    ++totals_.restarts;
    totals_.last_error = "the worker restarted";
    last_ids_.clear();
    sink.cleared();
    complete_ = event.first;
  } else if (!known) {
    if (!event.first) complete_ = false;
  } else if (event.event_id - last->second > 1) {
    ++totals_.gaps;
    totals_.last_error = fmt::format("event {} followed event {}", event.event_id, last->second);
    complete_ = false;
    // Only the publishers of envelopes promise ids without holes.
    if (event.publisher_id) sink.cleared();
  }
}

void DynamoStream::apply(const RouterEvent& event, EventSink& sink) {
  ++totals_.batches;
  const auto last = event.publisher_id ? last_ids_.find(*event.publisher_id) : last_ids_.end();
  if (last != last_ids_.end() && !event.first && event.event_id < last->second) return skipped_.add(Skip::duplicate);
  follow_ids(event, sink);
  if (last_ids_.size() > max_publishers) last_ids_.erase(last_ids_.begin());
  last_ids_[event.publisher_id.value_or(0)] = event.event_id;

  event.play(sink);
  if (event.skip) skipped_.add(*event.skip);
  if (event.skip == Skip::malformed_event) complete_ = false;
  if (!event.skip && event.kind == RouterEvent::Kind::cleared) complete_ = true;
}

}  // namespace kvatlas
