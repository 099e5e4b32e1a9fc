#include "arrivals.hpp"

#include <algorithm>
#include <unordered_map>

#include "events/mix.hpp"

namespace kvatlas::sim {

Arrivals::Arrivals(const Trace& trace, const Settings& settings)
    : trace_(trace), settings_(settings), nexts_(trace.size()) {
  std::unordered_map<std::uint64_t, std::size_t> latest;
  for (std::size_t index = 0; index < trace.size(); ++index) {
    const TraceRequest& request = trace[index];
    const bool waits = request.delay_ms && (request.awaits_reply || settings.sessions > 0);
    const auto before = waits ? latest.find(request.session) : latest.end();
    if (before == latest.end()) {
      firsts_.push_back(index);
    } else {
      nexts_[before->second] = index;
    }
    latest[request.session] = index;
  }

  if (settings.sessions > 0) {
    find_shared_blocks();
    for (std::uint32_t count = 0; count < settings.sessions; ++count) {
      start_session(Time(ramp_up * count / settings.sessions));
    }
  } else if (settings.in_flight > 0) {
    ready_.insert(firsts_.begin(), firsts_.end());
    for (std::uint32_t count = 0; count < settings.in_flight && !ready_.empty(); ++count) fill_place(Time());
  } else {
    for (const std::size_t first : firsts_) agenda_.emplace(time_of(trace[first]), Arrival{first});
  }
}

// Among sorted prompts, each shares the most with one of its two neighbours.
void Arrivals::find_shared_blocks() {
  std::vector<std::pair<std::vector<LocalHash>, std::size_t>> openings;
  openings.reserve(firsts_.size());
  for (const std::size_t first : firsts_) openings.emplace_back(hashes_of({first}), first);
  std::ranges::sort(openings);
  shared_blocks_.resize(trace_.size());
  for (std::size_t i = 1; i < openings.size(); ++i) {
    const auto& [hashes, first] = openings[i];
    const auto& [other_hashes, other] = openings[i - 1];
    shared_blocks_[first] = static_cast<std::size_t>(std::ranges::mismatch(hashes, other_hashes).in1 - hashes.begin());
    shared_blocks_[other] = std::max(shared_blocks_[other], shared_blocks_[first]);
  }
  for (std::size_t index = 0; index < trace_.size(); ++index) {
    if (nexts_[index]) shared_blocks_[*nexts_[index]] = shared_blocks_[index];
  }
}

void Arrivals::start_session(Time time) {
  agenda_.emplace(time, Arrival{firsts_[started_sessions_ % firsts_.size()], started_sessions_ / firsts_.size()});
  ++started_sessions_;
}

void Arrivals::fill_place(Time time) {
  if (!ready_.empty()) agenda_.emplace(time, Arrival{ready_.extract(ready_.begin()).value()});
}

Time Arrivals::time_of(const TraceRequest& request) const {
  return Time(from_ms(request.timestamp_ms / settings_.speed));
}

std::optional<Time> Arrivals::due() const {
  return agenda_.empty() ? std::nullopt : std::optional(agenda_.begin()->first);
}

Arrival Arrivals::take() { return agenda_.extract(agenda_.begin()).mapped(); }

void Arrivals::finished(const Arrival& arrival, Time now) {
  const std::optional<std::size_t> next = nexts_[arrival.index];
  if (settings_.in_flight > 0) {
    if (next) ready_.insert(*next);
    fill_place(now);
  } else if (next) {
    const TraceRequest& request = trace_[*next];
    const Time after_pause = now + from_ms(request.delay_ms.value_or(0) / settings_.speed);
    agenda_.emplace(settings_.sessions > 0 ? after_pause : std::max(after_pause, time_of(request)),
                    Arrival{*next, arrival.lap});
  } else if (settings_.sessions > 0 && (settings_.duration || started_sessions_ < firsts_.size())) {
    // Without a duration, the run ends when every session has had its turn.
    start_session(now);
  }
}

std::vector<LocalHash> Arrivals::hashes_of(const Arrival& arrival) const {
  std::vector<LocalHash> hashes = block_hashes(trace_[arrival.index], settings_.block_size);
  if (arrival.lap == 0) return hashes;
  for (std::size_t block = shared_blocks_[arrival.index]; block < hashes.size(); ++block) {
    hashes[block] = LocalHash{mix(static_cast<std::uint64_t>(hashes[block]) + arrival.lap)};
  }
  return hashes;
}

}  // namespace kvatlas::sim
