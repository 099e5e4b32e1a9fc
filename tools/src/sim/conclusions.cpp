// Answers the questions that a study is run for, each in a few sentences with the figures behind them.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "wording.hpp"

namespace kvatlas::sim {
namespace {

/// Another seed can move a figure by about this much, so a smaller difference decides nothing.
constexpr double noise = 0.02;
/// More cache is recommended if twice as much gains this share.
constexpr double worthwhile = 0.05;

/// Where the traffic waits for the fleet, or the run is cut off, a better policy finishes more requests. Otherwise all
/// finish the same ones, and only their latency differs.
bool throughput_counts(const Settings& settings) {
  return settings.sessions > 0 || settings.in_flight > 0 || settings.duration;
}

/// By what share `a` is better than `b`.
double throughput_gain(const Study& study, const Figures& a, const Figures& b) {
  return throughput_counts(study.plan.settings) ? a.requests_per_s / b.requests_per_s - 1 : 0;
}

double latency_gain(const Figures& a, const Figures& b) { return 1 - a.latency_mean_s / b.latency_mean_s; }

std::string best_policy(const Study& study) {
  const std::vector<std::size_t> ranks = ranking(study);
  if (ranks.empty()) return "Unknown. No request finished.";
  const std::string& name = study.plan.policies[ranks.front()];
  const Figures best = figures_of(study.outcomes[ranks.front()]);
  const std::string result =
      fmt::format("It serves {:.2f} requests a second, with a hit rate of {} and a mean latency of {}.",
                  best.requests_per_s, percent(best.hit_rate), in_seconds(best.latency_mean_s));
  if (study.outcomes.size() == 1) return fmt::format("Only {} was simulated. {}", name, result);

  std::vector<std::string_view> level;
  std::string comparison;
  for (const std::size_t rank : std::span(ranks).subspan(1)) {
    const std::string& other_name = study.plan.policies[rank];
    const Figures other = figures_of(study.outcomes[rank]);
    const double more = throughput_gain(study, best, other);
    if (more <= noise && latency_gain(best, other) <= noise) {
      level.push_back(other_name);
    } else if (comparison.empty()) {
      comparison = more > noise
                       ? fmt::format(" It serves {:.2f} times the requests of the next best, {}.", 1 + more, other_name)
                       : fmt::format(" Its latency is {:.0f}% lower than with the next best, {}.",
                                     100 * latency_gain(best, other), other_name);
    }
  }
  if (!level.empty() && level.size() + 1 == study.outcomes.size()) {
    return fmt::format("None. All are within {:.0f}% of {}. {}", 100 * noise, name, result);
  }
  const std::string ties =
      level.empty() ? "" : fmt::format(" Within {:.0f}% of it: {}.", 100 * noise, fmt::join(level, ", "));
  return fmt::format("{}{}. {}{}{}", name, level.empty() ? "" : ", in a draw", result, ties, comparison);
}

std::string more_cache(const Study& study) {
  const Outcome& outcome = study.outcomes.front();
  if (outcome.requests.empty()) return "Unknown. No request finished.";
  const double evicted = missed_share(outcome, MissCause::evicted);
  if (evicted == 0) return "Not in this run. Nothing was evicted before it was needed again.";
  if (!study.doubled_cache) {
    return fmt::format("Perhaps. It could add up to {} to the hit rate, which is the share lost to evictions.",
                       percent(evicted));
  }
  const Figures now = figures_of(outcome);
  const Figures& then = *study.doubled_cache;
  const double more = throughput_gain(study, then, now);
  const std::string throughput =
      std::abs(more) > noise ? fmt::format(", and it serves {:.2f} times the requests", 1 + more) : "";
  return fmt::format(
      "{} With twice the cache, the hit rate of {} goes from {} to {} and its mean latency from {} to {}{}.",
      std::max(more, latency_gain(then, now)) >= worthwhile ? "Yes." : "Hardly.", outcome.policy, percent(now.hit_rate),
      percent(then.hit_rate), in_seconds(now.latency_mean_s), in_seconds(then.latency_mean_s), throughput);
}

std::string fetching(const Study& study) {
  const Outcome& outcome = study.outcomes.front();
  const Figures with = figures_of(outcome);
  const Figures& without = *study.without_fetching;
  const double gain = std::max(throughput_gain(study, with, without), latency_gain(with, without));
  return fmt::format(
      "{} With {} of {} tokens in all, the mean TTFT of {} goes from {} to {} and its mean latency from {} to {}.",
      gain > noise ? "Yes." : "Hardly.", outcome.fetches == 1 ? "1 fetch" : grouped(outcome.fetches) + " fetches",
      grouped(outcome.fetched_tokens), outcome.policy, in_seconds(without.ttft_mean_s), in_seconds(with.ttft_mean_s),
      in_seconds(without.latency_mean_s), in_seconds(with.latency_mean_s));
}

std::string sessions_held(const Study& study) {
  const Capacity& capacity = study.capacity;
  if (capacity.tried.empty()) return "Unknown. " + capacity.why_unknown;
  const double target_s = study.plan.ttft_target_s;
  const std::string condition = fmt::format("{:.0f}% of the pace of an idle fleet{}", 100 * least_pace,
                                            target_s > 0 ? fmt::format(" and a p99 TTFT within {} s", target_s) : "");
  const SessionPoint* most = capacity.most();
  if (most == nullptr) return fmt::format("None. Even a single session does not keep {}.", condition);
  const bool is_last = most == &capacity.tried.back();
  return fmt::format("{} {} with {}. That many keep {}, with a mean latency of {}; {}.", is_last ? "At least" : "About",
                     grouped(most->sessions), study.plan.policies.front(), condition,
                     in_seconds(most->figures.latency_mean_s),
                     is_last ? "more would take long to simulate" : grouped(std::next(most)->sessions) + " do not");
}

std::string smallest_fleet(const Study& study) {
  const double target_s = study.plan.ttft_target_s;
  const SweepPoint* smallest = study.smallest_fleet();
  if (smallest == nullptr) return fmt::format("None. No fleet that was tried has a p99 TTFT within {} s.", target_s);
  return fmt::format("{}. With {} host tokens each, that is the smallest fleet tried whose p99 TTFT is within {} s.",
                     counted(smallest->workers, "worker"), grouped(smallest->host_cache_tokens), target_s);
}

}  // namespace

std::vector<std::size_t> ranking(const Study& study) {
  std::vector<Figures> figures;
  std::vector<std::size_t> ranks;
  for (const Outcome& outcome : study.outcomes) {
    if (!outcome.requests.empty()) ranks.push_back(figures.size());
    figures.push_back(figures_of(outcome));
  }
  // Those whose throughput is level with the highest are ranked by latency, and the rest by how far they fall short.
  const Figures fastest = std::ranges::max(figures, {}, &Figures::requests_per_s);
  std::ranges::stable_sort(ranks, {}, [&](std::size_t index) {
    return std::pair(std::max(throughput_gain(study, fastest, figures[index]), noise), figures[index].latency_mean_s);
  });
  return ranks;
}

std::vector<Entry> conclusions(const Study& study) {
  std::vector<Entry> entries = {{"Which policy wins?", best_policy(study)},
                                {"Would more cache help?", more_cache(study)},
                                {"How many sessions can this fleet hold?", sessions_held(study)}};
  const Outcome& first = study.outcomes.front();
  if (study.without_fetching && !first.requests.empty()) entries.push_back({"Does the network pay?", fetching(study)});
  if (first.drained_tokens > 0) {
    entries.push_back(
        {"What does the drain cost?",
         fmt::format("The drained worker's conversations keep {} of their hits.", percent(first.kept_share()))});
  }
  if (study.plan.ttft_target_s > 0) entries.push_back({"Which fleet meets the target?", smallest_fleet(study)});
  return entries;
}

}  // namespace kvatlas::sim
