#include "tools/sim/study.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <set>
#include <thread>
#include <unordered_set>
#include <utility>

#include "base/executor.hpp"
#include "base/log.hpp"
#include "base/periodic_task.hpp"
#include "capacity.hpp"

namespace kvatlas::sim {
namespace {

using Run = std::function<void()>;

void run_all(const std::vector<Run>& runs) {
  // Each run holds the block tables of a whole fleet, so memory limits how many go at once.
  const unsigned threads = std::clamp(std::thread::hardware_concurrency(), 1U, 8U);
  std::atomic<std::size_t> done = 0;
  const PeriodicTask progress("progress", std::chrono::seconds(5), [&, first = true]() mutable {
    if (!std::exchange(first, false)) log::info("{} of {} simulations are done", done.load(), runs.size());
  });
  run_in_parallel("simulation", runs.size(), threads, [&](std::size_t index) {
    runs[index]();
    ++done;
  });
}

TraceSummary summary_of(const TraceFile& file) {
  const Trace& trace = file.requests;
  TraceSummary summary{file.dialect, file.assumptions, file.delays_include_replies, trace.size()};
  std::unordered_set<std::uint64_t> conversations;
  for (const TraceRequest& request : trace) {
    if (request.delay_ms) conversations.insert(request.session);
    summary.sessions += !request.delay_ms;
    summary.replies += request.output_length > 1;
    summary.mean_prompt_tokens += request.input_length / static_cast<double>(trace.size());
    summary.id_tokens = std::max(summary.id_tokens, request.block_size > 0 ? request.block_size : request.id_tokens);
  }
  summary.conversations = conversations.size();
  summary.span_s = trace.back().timestamp_ms / 1000;
  return summary;
}

/// Runs what depends on the first policy's outcome.
void follow_up(const Trace& trace, Study& study) {
  const Plan& plan = study.plan;
  const Outcome& first = study.outcomes.front();
  study.pooled_hit_rate = pooled_hit_rate(trace, plan.settings, first);
  if (plan.advice && plan.settings.fetch_rate > 0) {
    Settings unlinked = plan.settings;
    unlinked.fetch_rate = 0;
    study.without_fetching = figures_of(simulate(trace, unlinked, first.policy));
  }
  if (!plan.advice || first.total.missed_tokens[static_cast<std::size_t>(MissCause::evicted)] == 0) return;
  Settings doubled = plan.settings;
  doubled.cache_tokens *= 2;
  doubled.host_cache_tokens *= 2;
  if (cache_blocks(trace, doubled) > max_cache_blocks) return;
  study.doubled_cache = figures_of(simulate(trace, doubled, first.policy));
}

void plan_curve(const Trace& trace, Study& study, std::vector<Run>& runs) {
  const Plan& plan = study.plan;
  Settings settings = plan.settings;
  for (const double factor : {0.125, 0.25, 0.5, 1.0, 2.0, 4.0}) {
    settings.cache_tokens = static_cast<std::uint64_t>(static_cast<double>(plan.settings.cache_tokens) * factor);
    if (settings.cache_tokens >= settings.block_size && cache_blocks(trace, settings) <= max_cache_blocks) {
      study.curve.push_back({settings.cache_tokens, 0, std::vector<double>(plan.policies.size())});
    }
  }
  for (CurvePoint& point : study.curve) {
    settings.cache_tokens = point.cache_tokens;
    for (std::size_t index = 0; index < plan.policies.size(); ++index) {
      runs.emplace_back([&trace, &plan, &point, settings, index] {
        const Outcome outcome = simulate(trace, settings, plan.policies[index]);
        point.hit_rates[index] = outcome.total.hit_rate();
        if (index == 0) point.pooled_hit_rate = pooled_hit_rate(trace, settings, outcome);
      });
    }
  }
}

void plan_sweep(const Trace& trace, Study& study, std::vector<Run>& runs) {
  const Plan& plan = study.plan;
  for (const std::uint32_t workers : std::set(plan.sweep_workers.begin(), plan.sweep_workers.end())) {
    for (const std::uint64_t host :
         std::set(plan.sweep_host_cache_tokens.begin(), plan.sweep_host_cache_tokens.end())) {
      study.sweep.push_back({workers, host});
    }
  }
  for (SweepPoint& point : study.sweep) {
    Settings settings = plan.settings;
    settings.workers = point.workers;
    settings.host_cache_tokens = point.host_cache_tokens;
    validate(settings);
    runs.emplace_back([&trace, &plan, &point, settings] {
      point.figures = figures_of(simulate(trace, settings, plan.policies.front()));
      point.meets_target = point.figures.ttft_p99_s <= plan.ttft_target_s;
    });
  }
}

}  // namespace

std::vector<double> sorted_times_s(const Outcome& outcome, double Served::* time) {
  std::vector<double> times;
  times.reserve(outcome.requests.size());
  for (const Served& request : outcome.requests) times.push_back(request.*time);
  std::ranges::sort(times);
  return times;
}

double quantile(std::span<const double> sorted, double share) {
  const auto rank = static_cast<std::size_t>(std::ceil(share * static_cast<double>(sorted.size())));
  return sorted[std::clamp<std::size_t>(rank, 1, sorted.size()) - 1];
}

Figures figures_of(const Outcome& outcome) {
  if (outcome.requests.empty()) return {};
  const auto count = static_cast<double>(outcome.requests.size());
  Served sum;
  double decoded = 0;
  for (const Served& request : outcome.requests) {
    sum.wait_s += request.wait_s;
    sum.ttft_s += request.ttft_s;
    sum.latency_s += request.latency_s;
    decoded += std::max(request.output_tokens, 1U) - 1;
  }
  const std::vector<double> ttfts = sorted_times_s(outcome, &Served::ttft_s);
  const auto busiest = static_cast<double>(std::ranges::max(outcome.workers, {}, &Traffic::requests).requests);
  return {.requests_per_s = count / outcome.duration_s,
          .hit_rate = outcome.total.hit_rate(),
          .wait_mean_s = sum.wait_s / count,
          .wait_p99_s = quantile(sorted_times_s(outcome, &Served::wait_s), 0.99),
          .ttft_mean_s = sum.ttft_s / count,
          .ttft_p50_s = quantile(ttfts, 0.5),
          .ttft_p99_s = quantile(ttfts, 0.99),
          .tpot_mean_ms = 1000 * (sum.latency_s - sum.ttft_s) / std::max(decoded, 1.0),
          .latency_mean_s = sum.latency_s / count,
          .imbalance = busiest * static_cast<double>(outcome.workers.size()) / count};
}

const SweepPoint* Study::smallest_fleet() const {
  const auto found = std::ranges::find_if(sweep, &SweepPoint::meets_target);
  return found == sweep.end() ? nullptr : &*found;
}

Study run_study(const TraceFile& file, std::string title, const Plan& plan) {
  validate(plan.settings);
  const Trace& trace = file.requests;
  Study study{.plan = plan,
              .title = std::move(title),
              .trace = summary_of(file),
              .outcomes = std::vector<Outcome>(plan.policies.size())};
  std::vector<Run> runs;
  // The search is the longest job, so it starts first.
  if (plan.advice) runs.emplace_back([&] { study.capacity = find_capacity(trace, study.trace, plan); });
  for (std::size_t index = 0; index < plan.policies.size(); ++index) {
    runs.emplace_back([&, index] {
      study.outcomes[index] = simulate(trace, plan.settings, plan.policies[index]);
      if (index == 0) follow_up(trace, study);
    });
  }
  if (plan.cache_curves) plan_curve(trace, study, runs);
  plan_sweep(trace, study, runs);
  run_all(runs);
  return study;
}

}  // namespace kvatlas::sim
