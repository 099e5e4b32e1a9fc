#pragma once

#include "events/engine/engine_stream.hpp"
#include "indexer/catalog.hpp"

namespace kvatlas {

inline void copy_totals(const StreamTotals& totals, const SkipCounts& skipped, FeedStatus& status) {
  status.batches = totals.batches;
  status.gaps = totals.gaps;
  status.restarts = totals.restarts;
  status.recoveries = totals.recoveries;
  status.failed_recoveries = totals.failed_recoveries;
  status.undecodable = totals.undecodable;
  status.last_error = totals.last_error;
  skipped.each([&](std::string_view reason, std::uint64_t count) {
    auto found = status.skipped.find(reason);
    if (found == status.skipped.end()) found = status.skipped.emplace(reason, 0).first;
    found->second = count;
  });
}

inline SyncState sync_state_of(StreamState state) {
  if (state == StreamState::exact) return SyncState::exact;
  return state == StreamState::recovering ? SyncState::recovering : SyncState::partial;
}

}  // namespace kvatlas
