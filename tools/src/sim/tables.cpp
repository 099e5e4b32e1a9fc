// The figures of a study as tables, and the meanings of their headings.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "wording.hpp"

namespace kvatlas::sim {
namespace {

std::string number(double value, int decimals, std::string_view unit = {}) {
  return std::isnan(value) ? "-" : fmt::format("{:.{}f}{}", value, decimals, unit);
}

std::string arrivals_of(const Study& study) {
  const Settings& settings = study.plan.settings;
  const std::string cut = settings.duration ? fmt::format(" for {:g} s", to_seconds(*settings.duration)) : "";
  if (settings.in_flight > 0) return fmt::format("{} at a time{}", grouped(settings.in_flight), cut);
  const std::string speed = settings.speed == 1 ? "" : fmt::format(" at {:g} times their speed", settings.speed);
  if (settings.sessions > 0)
    return fmt::format("as {} at a time{}{}", counted(settings.sessions, "session"), speed, cut);
  if (study.trace.span_s == 0) return fmt::format("from a common start{}{}", speed, cut);
  return fmt::format("by their times, which span {:.0f} s{}{}", study.trace.span_s,
                     speed.empty() && cut.empty() ? "" : ",", speed + cut);
}

Table session_table(const Study& study) {
  Table table{fmt::format("Sessions with the {} policy", study.plan.policies.front()),
              {{"Sessions", "Requests/s", "Hit rate", "Mean wait", "p99 TTFT", "Mean latency", "Pace", "Held"}}};
  for (const SessionPoint& point : study.capacity.tried) {
    const Figures& figures = point.figures;
    table.rows.push_back({grouped(point.sessions), number(figures.requests_per_s, 2), percent(figures.hit_rate),
                          in_seconds(figures.wait_mean_s), in_seconds(figures.ttft_p99_s),
                          in_seconds(figures.latency_mean_s), percent(point.pace), point.is_held ? "yes" : "no"});
  }
  return table;
}

Table sweep_table(const Study& study) {
  const bool has_target = study.plan.ttft_target_s > 0;
  Table table{fmt::format("Fleet sizes with the {} policy", study.plan.policies.front()),
              {{"Workers", "Host tokens each", "Requests/s", "Hit rate", "Mean TTFT", "p99 TTFT"}}};
  if (has_target) table.rows[0].emplace_back("Target");
  for (const SweepPoint& point : study.sweep) {
    const Figures& figures = point.figures;
    table.rows.push_back({std::to_string(point.workers), grouped(point.host_cache_tokens),
                          number(figures.requests_per_s, 2), percent(figures.hit_rate), in_seconds(figures.ttft_mean_s),
                          in_seconds(figures.ttft_p99_s)});
    if (has_target) table.rows.back().emplace_back(point.meets_target ? "met" : "missed");
  }
  return table;
}

/// Heading, meaning.
using Term = std::pair<std::string_view, std::string_view>;

constexpr Term policy_terms[] = {
    {"default", "kvatlas's own policy, which weighs cached prefixes against load and has the queue."},
    {"round-robin", "Each worker in turn."},
    {"least-loaded", "The worker with the fewest requests."},
    {"dynamo", "The cost formula of NVIDIA Dynamo's KV router."},
    {"lmetric", "The lowest product of prefill tokens and requests, from the LMetric paper."},
    {"smg", "A model of the cache_aware policy of SMG, the successor of SGLang's router."},
    {"llm-d", "A model of llm-d's default scorers: prefix, queue length and cache use."},
};

constexpr Term figure_terms[] = {
    {"Session", "One conversation or agent. It sends a turn, waits for the reply, pauses, and sends the next."},
    {"Requests/s", "The requests that finished, divided by the length of the run."},
    {"Hit rate", "The share of prompt tokens that were cached and did not have to be computed."},
    {"Wait", "The time that a request spent in the router's queue. It is part of TTFT and latency."},
    {"TTFT", "The time from a request's arrival to its first token. 99% of requests stay within the p99."},
    {"Time a token", "The mean time between two output tokens."},
    {"Latency", "The time from a request's arrival to its last token."},
    {"Busiest/mean", "The busiest worker's requests, divided by the mean. At 1.00 all get the same number."},
    {"Pooled cache", "One LRU cache as large as all the workers' together, given the same requests in order."},
    {"Never seen", "Tokens that no earlier request had. No cache can hold them."},
    {"Evicted", "Tokens that had been cached, but had made room for others."},
    {"Passed over", "Tokens that were cached on another worker than the chosen one."},
    {"Out of sync", "Tokens that missed while the router's knowledge of the caches was out of date."},
};

constexpr Term pace_term = {
    "Pace", "How fast sessions advance, pauses included, compared with idle workers that evict nothing."};

}  // namespace

std::string percent(double share) { return number(100 * share, 1, "%"); }
std::string in_seconds(double seconds) { return number(seconds, 2, " s"); }

std::string grouped(std::uint64_t number) {
  std::string digits = std::to_string(number);
  for (std::size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, ",");
  return digits;
}

std::string counted(std::uint64_t number, std::string_view noun) {
  return fmt::format("{} {}{}", grouped(number), noun, number == 1 ? "" : "s");
}

double missed_share(const Outcome& outcome, MissCause cause) {
  if (outcome.total.prompt_tokens == 0) return Figures::unknown;
  return static_cast<double>(outcome.total.missed_tokens[static_cast<std::size_t>(cause)]) /
         static_cast<double>(outcome.total.prompt_tokens);
}

std::string setting_of(const Study& study) {
  const Settings& settings = study.plan.settings;
  const TraceSummary& trace = study.trace;
  const std::string sessions = trace.conversations > 0 ? " in " + counted(trace.sessions, "session") : "";
  const std::string dialect =
      trace.dialect.empty() ? ""
                            : fmt::format(" ({} format, ids of {})", trace.dialect, counted(trace.id_tokens, "token"));
  const std::string host =
      settings.host_cache_tokens ? fmt::format(" and {} in host memory", grouped(settings.host_cache_tokens)) : "";
  return fmt::format(
      "The trace has {}{}{}. They were sent {}, to {}, each with a cache of {} tokens{} in blocks of {}.",
      counted(trace.requests, "request"), sessions, dialect, arrivals_of(study), counted(settings.workers, "worker"),
      grouped(settings.cache_tokens), host, settings.block_size);
}

Table policy_table(const Study& study) {
  Table table{"Policies",
              {{"Policy", "Requests/s", "Hit rate", "Mean wait", "Mean TTFT", "p99 TTFT", "Time a token",
                "Mean latency", "Busiest/mean"}}};
  if (!study.outcomes.front().requests.empty()) {
    table.note = fmt::format("One pooled cache of the same total size would hit {}.", percent(study.pooled_hit_rate));
  }
  for (const Outcome& outcome : study.outcomes) {
    const Figures figures = figures_of(outcome);
    table.rows.push_back({outcome.policy, number(figures.requests_per_s, 2), percent(figures.hit_rate),
                          in_seconds(figures.wait_mean_s), in_seconds(figures.ttft_mean_s),
                          in_seconds(figures.ttft_p99_s), number(figures.tpot_mean_ms, 1, " ms"),
                          in_seconds(figures.latency_mean_s), number(figures.imbalance, 2)});
    if (const auto waited =
            std::ranges::count_if(outcome.requests, [](const Served& each) { return each.wait_s > 0; })) {
      table.note +=
          fmt::format(" Under {}, {} of the requests waited at the router, and the p99 wait was {}.", outcome.policy,
                      percent(static_cast<double>(waited) / static_cast<double>(outcome.requests.size())),
                      in_seconds(figures.wait_p99_s));
    }
  }
  return table;
}

Table miss_table(const Study& study) {
  Table table{"Where the prompt tokens went",
              {{"Policy", "Hit", "Never seen", "Evicted", "Passed over", "Out of sync"}}};
  for (const Outcome& outcome : study.outcomes) {
    auto& row = table.rows.emplace_back();
    row = {outcome.policy, percent(figures_of(outcome).hit_rate)};
    for (const MissCause cause : simulated_miss_causes) row.push_back(percent(missed_share(outcome, cause)));
  }
  return table;
}

std::vector<Table> sizing_tables(const Study& study) {
  std::vector<Table> tables;
  if (!study.capacity.tried.empty()) tables.push_back(session_table(study));
  if (!study.sweep.empty()) tables.push_back(sweep_table(study));
  return tables;
}

std::vector<Entry> terms(const Study& study) {
  std::vector<Entry> entries;
  const auto add = [&](const Term& term) { entries.push_back({std::string(term.first), std::string(term.second)}); };
  for (const Term& term : policy_terms) {
    if (std::ranges::count(study.plan.policies, term.first) > 0) add(term);
  }
  std::ranges::for_each(figure_terms, add);
  if (!study.capacity.tried.empty()) add(pace_term);
  return entries;
}

}  // namespace kvatlas::sim
