// Says when each request of a trace arrives. A turn that waits for the reply to the one before it makes a closed loop,
// in which a slow fleet gets less traffic, as it does from real agents. There are three ways to run a trace:
//
//   - By its timestamps. Only turns that the trace marks as waiting for a reply do so.
//   - With --in-flight, the earliest request that waits for no reply takes each free place. Nothing pauses.
//   - With --sessions, every later turn waits for its reply and its pause, and a new session follows each that ends.
#pragma once

#include <map>
#include <set>

#include "tools/sim/simulation.hpp"

namespace kvatlas::sim {

class Arrivals {
 public:
  Arrivals(const Trace& trace, const Settings& settings);

  /// When take() is next due; nothing until some request has finished.
  std::optional<Time> due() const;
  Arrival take();
  void finished(const Arrival& arrival, Time now);

  /// The request's block hashes. In a later lap its session is a new conversation under the same system prompt.
  std::vector<LocalHash> hashes_of(const Arrival& arrival) const;

 private:
  void find_shared_blocks();
  void start_session(Time time);
  void fill_place(Time time);
  Time time_of(const TraceRequest& request) const;

  const Trace& trace_;
  const Settings& settings_;
  /// The requests that wait for no reply, and for each request the one that waits for its reply.
  std::vector<std::size_t> firsts_;
  std::vector<std::optional<std::size_t>> nexts_;
  /// For each request, how many blocks at the start of its session are common to another session.
  std::vector<std::size_t> shared_blocks_;

  std::uint64_t started_sessions_ = 0;
  /// With --in-flight, the requests that only lack a free place.
  std::set<std::size_t> ready_;
  std::multimap<Time, Arrival> agenda_;
};

}  // namespace kvatlas::sim
