// A study is the set of simulations behind one report: each policy, and optionally other cache and fleet sizes.
#pragma once

#include "tools/sim/simulation.hpp"

namespace kvatlas::sim {

struct Figures {
  double requests_per_s = 0;
  double hit_rate = 0;
  double ttft_mean_s = 0;
  double ttft_p50_s = 0;
  double ttft_p99_s = 0;
  /// The time from one token to the next, over all tokens.
  double tpot_mean_ms = 0;
  double latency_mean_s = 0;
  /// The busiest worker's number of requests, divided by the mean.
  double imbalance = 0;
};

Figures figures_of(const Outcome& outcome);
std::vector<double> sorted_ttfts_s(const Outcome& outcome);
/// The least value that this share of the values does not exceed.
double quantile(std::span<const double> sorted, double share);

struct Plan {
  Settings settings;
  std::vector<PolicyKind> policies;
  /// Whether to run smaller and larger caches too.
  bool cache_curves = false;

  /// The first policy is also run with every combination of these worker counts and host cache sizes.
  std::vector<std::uint32_t> sweep_workers;
  std::vector<std::uint64_t> sweep_host_cache_tokens;
  /// The target for the p99 TTFT, or 0 if there is none.
  double ttft_target_s = 0;
};

struct CurvePoint {
  /// The size of each worker's cache.
  std::uint64_t cache_tokens = 0;
  double pooled_hit_rate = 0;
  /// One for each policy.
  std::vector<double> hit_rates;
};

struct SweepPoint {
  std::uint32_t workers = 0;
  std::uint64_t host_cache_tokens = 0;
  Figures figures;
  bool meets_target = false;
};

struct Study {
  Plan plan;
  /// What the trace is called.
  std::string title;
  double pooled_hit_rate = 0;
  /// One for each policy.
  std::vector<Outcome> outcomes;
  std::vector<CurvePoint> curve;
  /// By workers, then by host cache.
  std::vector<SweepPoint> sweep;

  /// The fewest workers that meet the target, with the least host cache; null if none does.
  const SweepPoint* smallest_fleet() const;
};

/// Uses every core. The result does not depend on how many there are.
Study run_study(const Trace& trace, std::string title, const Plan& plan);

}  // namespace kvatlas::sim
