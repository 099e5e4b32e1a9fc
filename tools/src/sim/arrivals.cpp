#include "arrivals.hpp"

#include <unordered_map>

#include "events/mix.hpp"

namespace kvatlas::sim {
namespace {

/// With --sessions, the first ones start evenly over this time.
constexpr Duration ramp_up = std::chrono::seconds(300);

std::unordered_set<std::uint64_t> ids_of_several_sessions(const Trace& trace, std::span<const std::size_t> firsts,
                                                          std::span<const std::optional<std::size_t>> nexts) {
  std::unordered_set<std::uint64_t> shared;
  std::unordered_map<std::uint64_t, std::size_t> owners;
  for (const std::size_t first : firsts) {
    for (std::optional<std::size_t> index = first; index; index = nexts[*index]) {
      for (const std::uint64_t id : trace[*index].hash_ids) {
        if (owners.try_emplace(id, first).first->second != first) shared.insert(id);
      }
    }
  }
  return shared;
}

}  // namespace

Arrivals::Arrivals(const Trace& trace, const Settings& settings)
    : trace_(trace), settings_(settings), nexts_(trace.size()) {
  std::unordered_map<std::uint64_t, std::size_t> latest;
  for (std::size_t index = 0; index < trace.size(); ++index) {
    const TraceRequest& request = trace[index];
    const auto before = request.delay_ms ? latest.find(request.session) : latest.end();
    if (before == latest.end()) {
      firsts_.push_back(index);
    } else {
      nexts_[before->second] = index;
    }
    latest[request.session] = index;
  }

  if (settings.sessions > 0) {
    shared_ids_ = ids_of_several_sessions(trace, firsts_, nexts_);
    for (std::uint32_t count = 0; count < settings.sessions; ++count) {
      start_session(Time(ramp_up * count / settings.sessions));
    }
  } else if (settings.in_flight > 0) {
    for (std::uint32_t count = 0; count < settings.in_flight; ++count) start_session(Time());
  } else {
    for (const std::size_t first : firsts_) start_session(Time(from_ms(trace[first].timestamp_ms / settings.speed)));
  }
}

// Only a run with a fixed end uses sessions again.
void Arrivals::start_session(Time time) {
  const std::uint64_t lap = started_sessions_ / firsts_.size();
  if (lap > 0 && (settings_.sessions == 0 || !settings_.duration)) return;
  agenda_.emplace(time, Arrival{firsts_[started_sessions_++ % firsts_.size()], lap});
}

std::optional<Time> Arrivals::due() const {
  return agenda_.empty() ? std::nullopt : std::optional(agenda_.begin()->first);
}

Arrival Arrivals::take() { return agenda_.extract(agenda_.begin()).mapped(); }

void Arrivals::finished(const Arrival& arrival, Time now) {
  if (const std::optional<std::size_t> next = nexts_[arrival.index]) {
    const double delay_ms = settings_.in_flight > 0 ? 0 : *trace_[*next].delay_ms / settings_.speed;
    agenda_.emplace(now + from_ms(delay_ms), Arrival{*next, arrival.lap});
  } else if (settings_.sessions > 0 || settings_.in_flight > 0) {
    start_session(now);
  }
}

TraceRequest Arrivals::request_of(const Arrival& arrival) const {
  TraceRequest request = trace_[arrival.index];
  for (std::uint64_t& id : request.hash_ids) {
    if (arrival.lap > 0 && !shared_ids_.contains(id)) id = mix(mix(id) + arrival.lap);
  }
  return request;
}

}  // namespace kvatlas::sim
