// Says when each request of a trace arrives. A request that follows another in its session waits for that one's reply
// and then for its own delay, so a slow fleet gets less traffic, as it does from real agents.
#pragma once

#include <map>
#include <unordered_set>

#include "tools/sim/simulation.hpp"

namespace kvatlas::sim {

struct Arrival {
  /// Its position in the trace.
  std::size_t index = 0;
  /// How often its session has been run before. A run that needs more sessions than the trace has uses them again.
  std::uint64_t lap = 0;
};

class Arrivals {
 public:
  Arrivals(const Trace& trace, const Settings& settings);

  /// When take() is next due; nothing until some request has finished.
  std::optional<Time> due() const;
  Arrival take();
  void finished(const Arrival& arrival, Time now);

  /// The request as it is sent. In a later lap, the ids that belong to its session alone are replaced, so that it is a
  /// new conversation under the same system prompt.
  TraceRequest request_of(const Arrival& arrival) const;

 private:
  void start_session(Time time);

  const Trace& trace_;
  const Settings& settings_;
  /// The first request of each session, and for each request the one that follows it.
  std::vector<std::size_t> firsts_;
  std::vector<std::optional<std::size_t>> nexts_;
  std::unordered_set<std::uint64_t> shared_ids_;

  std::uint64_t started_sessions_ = 0;
  std::multimap<Time, Arrival> agenda_;
};

}  // namespace kvatlas::sim
