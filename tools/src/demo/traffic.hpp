// Sends a trace's requests through a cluster, and counts what the engines report.
#pragma once

#include "tools/demo/cluster.hpp"
#include "tools/workload/trace.hpp"

namespace kvatlas::demo {

struct Tally {
  /// Only the engines' own counts and `exact_predictions` are filled in.
  Traffic traffic;
  std::vector<std::uint64_t> worker_requests;
  double seconds = 0;
};

/// Sends the trace through the proxy as fast as possible. With one request in flight, each request waits until the
/// router has the events of the one before.
Tally send_trace(Cluster& cluster, const Trace& trace, std::uint32_t in_flight);

/// Asks the idle cluster's index about each request, and then sends that straight to an engine to compare.
Traffic check_index(Cluster& cluster, std::span<const TraceRequest> requests, std::uint32_t block_size);

}  // namespace kvatlas::demo
