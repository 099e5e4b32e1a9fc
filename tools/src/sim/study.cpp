#include "tools/sim/study.hpp"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <set>
#include <thread>
#include <utility>

#include "base/executor.hpp"
#include "base/log.hpp"
#include "base/periodic_task.hpp"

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

/// The host tier holds copies of the device's blocks, so a worker's caches hold as much as the larger of them.
std::uint64_t pooled_tokens(const Settings& settings) {
  return std::max(settings.cache_tokens, settings.host_cache_tokens) * settings.workers;
}

void plan_curve(const Trace& trace, Study& study, std::vector<Run>& runs) {
  const Plan& plan = study.plan;
  for (const double factor : {0.125, 0.25, 0.5, 1.0, 2.0, 4.0}) {
    const auto tokens = static_cast<std::uint64_t>(static_cast<double>(plan.settings.cache_tokens) * factor);
    if (tokens >= plan.settings.block_size)
      study.curve.push_back({tokens, 0, std::vector<double>(plan.policies.size())});
  }
  for (CurvePoint& point : study.curve) {
    Settings settings = plan.settings;
    settings.cache_tokens = point.cache_tokens;
    runs.emplace_back([&trace, &point, settings] {
      point.pooled_hit_rate = pooled_hit_rate(trace, settings.block_size, pooled_tokens(settings));
    });
    for (std::size_t index = 0; index < plan.policies.size(); ++index) {
      runs.emplace_back([&trace, &rate = point.hit_rates[index], settings, policy = plan.policies[index]] {
        rate = simulate(trace, settings, policy).total.hit_rate();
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

std::vector<double> sorted_ttfts_s(const Outcome& outcome) {
  std::vector<double> ttfts;
  ttfts.reserve(outcome.requests.size());
  for (const Served& request : outcome.requests) ttfts.push_back(request.ttft_s);
  std::ranges::sort(ttfts);
  return ttfts;
}

double quantile(std::span<const double> sorted, double share) {
  const auto rank = static_cast<std::size_t>(std::ceil(share * static_cast<double>(sorted.size())));
  return sorted[std::clamp<std::size_t>(rank, 1, sorted.size()) - 1];
}

Figures figures_of(const Outcome& outcome) {
  const std::vector<double> ttfts = sorted_ttfts_s(outcome);
  const auto count = static_cast<double>(ttfts.size());
  const auto busiest = static_cast<double>(std::ranges::max(outcome.workers, {}, &Traffic::requests).requests);
  Figures figures{.requests_per_s = count / outcome.duration_s,
                  .hit_rate = outcome.total.hit_rate(),
                  .ttft_p50_s = quantile(ttfts, 0.5),
                  .ttft_p99_s = quantile(ttfts, 0.99),
                  .imbalance = busiest * static_cast<double>(outcome.workers.size()) / count};
  double decoded = 0;
  for (const Served& request : outcome.requests) {
    figures.ttft_mean_s += request.ttft_s / count;
    figures.latency_mean_s += request.latency_s / count;
    figures.tpot_mean_ms += 1000 * (request.latency_s - request.ttft_s);
    decoded += std::max(request.output_tokens, 1U) - 1;
  }
  figures.tpot_mean_ms /= std::max(decoded, 1.0);
  return figures;
}

const SweepPoint* Study::smallest_fleet() const {
  const auto found = std::ranges::find_if(sweep, &SweepPoint::meets_target);
  return found == sweep.end() ? nullptr : &*found;
}

Study run_study(const Trace& trace, std::string title, const Plan& plan) {
  validate(plan.settings);
  Study study{.plan = plan, .title = std::move(title), .outcomes = std::vector<Outcome>(plan.policies.size())};
  std::vector<Run> runs;
  for (std::size_t index = 0; index < plan.policies.size(); ++index) {
    runs.emplace_back([&, index] { study.outcomes[index] = simulate(trace, plan.settings, plan.policies[index]); });
  }
  runs.emplace_back(
      [&] { study.pooled_hit_rate = pooled_hit_rate(trace, plan.settings.block_size, pooled_tokens(plan.settings)); });
  if (plan.cache_curves) plan_curve(trace, study, runs);
  plan_sweep(trace, study, runs);
  run_all(runs);
  return study;
}

}  // namespace kvatlas::sim
