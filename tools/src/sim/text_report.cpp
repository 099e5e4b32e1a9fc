#include <fmt/core.h>

#include "base/table.hpp"
#include "tools/sim/report.hpp"

namespace kvatlas::sim {
namespace {

std::string percent(double share) { return fmt::format("{:.1f}%", 100 * share); }
std::string in_seconds(double seconds) { return fmt::format("{:.2f} s", seconds); }

std::string grouped(std::uint64_t number) {
  std::string digits = std::to_string(number);
  for (std::size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, ",");
  return digits;
}

std::string aligned(const Table& table) {
  const std::string text = "\n" + table.caption + "\n" + format_table(table.rows);
  return table.conclusion.empty() ? text : text + table.conclusion + "\n";
}

}  // namespace

std::string setting_of(const Study& study) {
  const Settings& settings = study.plan.settings;
  const Outcome& outcome = study.outcomes.front();
  const std::string pace = settings.in_flight ? fmt::format(", {} at a time,", settings.in_flight)
                                              : fmt::format(" over {:.0f} s", outcome.requests.back().arrival_s);
  const std::string host =
      settings.host_cache_tokens ? fmt::format(" and {} in host memory", grouped(settings.host_cache_tokens)) : "";
  return fmt::format("{} requests{} on {} workers, each with a cache of {} tokens{} in blocks of {}.",
                     grouped(outcome.requests.size()), pace, settings.workers, grouped(settings.cache_tokens), host,
                     settings.block_size);
}

Table policy_table(const Study& study) {
  Table table{"Policies",
              {{"Policy", "Hit rate", "Mean TTFT", "p99 TTFT", "Time a token", "Mean latency", "Busiest/mean"}},
              fmt::format("One pooled cache of the same total size would hit {}.", percent(study.pooled_hit_rate))};
  for (const Outcome& outcome : study.outcomes) {
    const Figures figures = figures_of(outcome);
    table.rows.push_back({std::string(to_string(outcome.policy)), percent(figures.hit_rate),
                          in_seconds(figures.ttft_mean_s), in_seconds(figures.ttft_p99_s),
                          fmt::format("{:.1f} ms", figures.tpot_mean_ms), in_seconds(figures.latency_mean_s),
                          fmt::format("{:.2f}", figures.imbalance)});
  }
  return table;
}

Table miss_table(const Study& study) {
  Table table{"Where the prompt tokens went",
              {{"Policy", "Hit", "Never seen", "Evicted", "Passed over", "Tokens unavailable", "Out of sync"}}};
  for (const Outcome& outcome : study.outcomes) {
    auto& row = table.rows.emplace_back();
    row = {std::string(to_string(outcome.policy)), percent(outcome.total.hit_rate())};
    for (const std::uint64_t tokens : outcome.total.missed_tokens) {
      row.push_back(percent(static_cast<double>(tokens) / static_cast<double>(outcome.total.prompt_tokens)));
    }
  }
  return table;
}

Table sweep_table(const Study& study) {
  const double target_s = study.plan.ttft_target_s;
  Table table{fmt::format("Fleet sizes with the {} policy", to_string(study.plan.policies.front())),
              {{"Workers", "Host tokens each", "Hit rate", "Mean TTFT", "p99 TTFT"}}};
  if (target_s > 0) table.rows[0].emplace_back("Target");
  for (const SweepPoint& point : study.sweep) {
    table.rows.push_back({std::to_string(point.workers), grouped(point.host_cache_tokens),
                          percent(point.figures.hit_rate), in_seconds(point.figures.ttft_mean_s),
                          in_seconds(point.figures.ttft_p99_s)});
    if (target_s > 0) table.rows.back().emplace_back(point.meets_target ? "met" : "missed");
  }
  if (const SweepPoint* smallest = study.smallest_fleet()) {
    table.conclusion =
        fmt::format("The smallest of these with a p99 TTFT within {} s is {} workers with {} host tokens each.",
                    target_s, smallest->workers, grouped(smallest->host_cache_tokens));
  } else if (target_s > 0) {
    table.conclusion = fmt::format("None of these has a p99 TTFT within {} s.", target_s);
  }
  return table;
}

std::string text_report(const Study& study) {
  return fmt::format("{}: {}\n{}{}{}", printable(study.title), setting_of(study), aligned(policy_table(study)),
                     aligned(miss_table(study)), study.sweep.empty() ? "" : aligned(sweep_table(study)));
}

}  // namespace kvatlas::sim
