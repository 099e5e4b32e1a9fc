#include "capacity.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

namespace kvatlas::sim {
namespace {

/// Long enough after the ramp-up for conversations to grow and for the caches to fill.
constexpr Duration run_length = std::chrono::minutes(40);
constexpr std::size_t least_conversations = 10;
/// The search ends when it knows the answer to within this share of it.
constexpr double precision = 0.125;
/// It does not double the sessions again after a run of this size.
constexpr std::uint64_t long_run_requests = 100'000;
constexpr std::uint64_t long_run_blocks = 10'000'000;

/// The time that the finished requests would have taken on idle workers that never evict anything.
double unavoidable_s(const Outcome& outcome, const Settings& settings) {
  const auto new_tokens =
      static_cast<double>(outcome.total.missed_tokens[static_cast<std::size_t>(MissCause::never_seen)]);
  double steps_ms = settings.step_ms * new_tokens / settings.step_prefill_tokens;
  for (const Served& request : outcome.requests) {
    steps_ms += (settings.step_ms + settings.decode_ms) * std::max(request.output_tokens, 1U);
  }
  const std::vector<double>& speeds = settings.worker_speeds;
  const double mean_speed = std::reduce(speeds.begin(), speeds.end()) / static_cast<double>(speeds.size());
  return (new_tokens / settings.prefill_rate + steps_ms / 1000) / mean_speed;
}

/// The share of the sessions' time that was not lost to waiting, to sharing a worker or to computing a prefix again.
double pace_of(const Outcome& outcome, const Settings& settings) {
  double lost_s = outcome.unfinished_s - unavoidable_s(outcome, settings);
  for (const Served& request : outcome.requests) lost_s += request.latency_s;
  const double sessions = settings.sessions;
  const double all_s = sessions * outcome.duration_s - (sessions - 1) * to_seconds(ramp_up) / 2;
  return std::clamp(1 - lost_s / all_s, 0.0, 1.0);
}

}  // namespace

const SessionPoint* Capacity::most() const {
  const auto too_many = std::ranges::find(tried, false, &SessionPoint::is_held);
  return too_many == tried.begin() ? nullptr : &*std::prev(too_many);
}

Capacity find_capacity(const Trace& trace, const TraceSummary& summary, const Plan& plan) {
  if (summary.conversations < least_conversations) {
    return {.why_unknown = fmt::format("That takes {} sessions of several turns, and the trace marks {}. A trace from "
                                       "`serve --trace-out` shows its sessions.",
                                       least_conversations, summary.conversations)};
  }
  Settings settings = plan.settings;
  settings.in_flight = 0;
  settings.duration = run_length;
  settings.sessions = 4 * settings.workers;
  if (cache_blocks(trace, settings) > moderate_cache_blocks) {
    return {.why_unknown = "The caches have too many blocks to try it out. Raise --block-size."};
  }

  Capacity capacity;
  std::uint32_t held = 0;
  std::uint32_t too_many = 0;
  for (;;) {
    const Outcome outcome = simulate(trace, settings, plan.policies.front());
    SessionPoint point{settings.sessions, figures_of(outcome), pace_of(outcome, settings)};
    point.is_held =
        point.pace >= least_pace && (plan.ttft_target_s == 0 || point.figures.ttft_p99_s <= plan.ttft_target_s);
    capacity.tried.push_back(point);
    (point.is_held ? held : too_many) = settings.sessions;
    const bool was_long = outcome.requests.size() > long_run_requests || 2 * held > max_sessions ||
                          outcome.total.prompt_tokens / settings.block_size > long_run_blocks;
    if (too_many == 0 ? was_long : too_many - held <= std::max(1.0, precision * held)) break;
    settings.sessions = too_many == 0 ? 2 * held : std::midpoint(held, too_many);
  }
  std::ranges::sort(capacity.tried, {}, &SessionPoint::sessions);
  return capacity;
}

}  // namespace kvatlas::sim
