// A study is the set of simulations behind one report: each policy, and optionally other caches, fleets and loads.
#pragma once

#include <limits>

#include "tools/sim/simulation.hpp"

namespace kvatlas::sim {

/// Of the requests that finished. If none did, those that are `unknown` here stay so.
struct Figures {
  static constexpr double unknown = std::numeric_limits<double>::quiet_NaN();

  double requests_per_s = 0;
  double hit_rate = unknown;
  /// The wait in the router's queue, which is part of the TTFT.
  double wait_mean_s = unknown;
  double wait_p99_s = unknown;
  double ttft_mean_s = unknown;
  double ttft_p50_s = unknown;
  double ttft_p99_s = unknown;
  /// The time from one token to the next, over all tokens.
  double tpot_mean_ms = unknown;
  double latency_mean_s = unknown;
  /// The busiest worker's number of requests, divided by the mean.
  double imbalance = unknown;
};

Figures figures_of(const Outcome& outcome);
std::vector<double> sorted_times_s(const Outcome& outcome, double Served::* time);
/// The least value that this share of the values does not exceed. There must be some.
double quantile(std::span<const double> sorted, double share);

struct Plan {
  Settings settings;
  /// The first is also used for every further question: more cache, more sessions and other fleets.
  std::vector<std::string> policies;
  /// Whether to find out what twice the cache would give, and how many sessions the fleet can hold.
  bool advice = false;
  /// Whether to run every policy with smaller and larger caches too.
  bool cache_curves = false;

  /// Every combination of these worker counts and host cache sizes is run.
  std::vector<std::uint32_t> sweep_workers;
  std::vector<std::uint64_t> sweep_host_cache_tokens;
  /// The target for the p99 TTFT, or 0 if there is none.
  double ttft_target_s = 0;
};

/// What the reports need to know of the trace.
struct TraceSummary {
  std::string dialect;
  std::vector<std::string> assumptions;
  bool delays_include_replies = false;
  std::size_t requests = 0;
  std::size_t sessions = 0;
  /// The sessions of more than one turn.
  std::size_t conversations = 0;
  /// The requests with more than one output token.
  std::size_t replies = 0;
  double mean_prompt_tokens = 0;
  /// The tokens that the finest ids cover, in the request where that is most.
  std::uint32_t id_tokens = 0;
  /// The last timestamp.
  double span_s = 0;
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

/// A fleet holds its sessions if they advance at least this fast, compared with sessions that have it to themselves.
inline constexpr double least_pace = 0.8;

struct SessionPoint {
  std::uint32_t sessions = 0;
  Figures figures;
  double pace = 0;
  /// The pace is enough, and the TTFT is within the target if there is one.
  bool is_held = false;
};

struct Capacity {
  /// The numbers of sessions that were tried, in rising order. Those that were held come first.
  std::vector<SessionPoint> tried;
  /// A sentence, if none could be tried.
  std::string why_unknown;

  /// The most sessions that were held; null if none were.
  const SessionPoint* most() const;
};

struct Study {
  Plan plan;
  /// What the trace is called.
  std::string title;
  TraceSummary trace;
  /// For the requests of the first policy's run.
  double pooled_hit_rate = 0;
  /// One for each policy.
  std::vector<Outcome> outcomes;
  /// With both tiers twice as large. It is run only for advice, and only if something was evicted.
  std::optional<Figures> doubled_cache;
  /// The same fleet without its links. It is run only for advice, and only if it has links.
  std::optional<Figures> without_fetching;
  Capacity capacity;
  std::vector<CurvePoint> curve;
  /// By workers, then by host cache.
  std::vector<SweepPoint> sweep;

  /// The fewest workers that meet the target, with the least host cache; null if none does.
  const SweepPoint* smallest_fleet() const;
};

/// Uses every core. The result does not depend on how many there are.
Study run_study(const TraceFile& file, std::string title, const Plan& plan);

}  // namespace kvatlas::sim
