#include <nlohmann/json.hpp>

#include "tools/sim/report.hpp"
#include "wording.hpp"

namespace kvatlas::sim {
namespace {

using nlohmann::json;

/// An unknown figure is written as null.
json json_of(const Figures& figures) {
  return {{"hit_rate", figures.hit_rate},         {"ttft_mean_s", figures.ttft_mean_s},
          {"ttft_p50_s", figures.ttft_p50_s},     {"ttft_p99_s", figures.ttft_p99_s},
          {"tpot_mean_ms", figures.tpot_mean_ms}, {"latency_mean_s", figures.latency_mean_s},
          {"imbalance", figures.imbalance},       {"requests_per_s", figures.requests_per_s},
          {"wait_mean_s", figures.wait_mean_s},   {"wait_p99_s", figures.wait_p99_s}};
}

json json_of(const Traffic& traffic) {
  json object = {{"requests", traffic.requests},
                 {"prompt_tokens", traffic.prompt_tokens},
                 {"cached_tokens", traffic.cached_tokens}};
  for (std::size_t cause = 0; cause < miss_cause_count; ++cause) {
    object["missed_tokens"][std::string(to_string(static_cast<MissCause>(cause)))] = traffic.missed_tokens[cause];
  }
  return object;
}

json json_of(const SweepPoint& point, bool has_target) {
  json object = json_of(point.figures);
  object["workers"] = point.workers;
  object["host_cache_tokens"] = point.host_cache_tokens;
  if (has_target) object["meets_target"] = point.meets_target;
  return object;
}

json json_of(const TraceSummary& trace) {
  return {{"dialect", trace.dialect.empty() ? json() : json(trace.dialect)},
          {"id_tokens", trace.id_tokens},
          {"requests", trace.requests},
          {"sessions", trace.sessions}};
}

void add_advice(const Study& study, json& report) {
  report["doubled_cache"] = study.doubled_cache ? json_of(*study.doubled_cache) : json();
  const SessionPoint* most = study.capacity.most();
  report["sessions_held"] = study.capacity.tried.empty() ? json() : json(most ? most->sessions : 0);
  json& tried = report["sessions_tried"] = json::array();
  for (const SessionPoint& point : study.capacity.tried) {
    tried.push_back(json_of(point.figures));
    tried.back().update({{"sessions", point.sessions}, {"pace", point.pace}, {"held", point.is_held}});
  }
}

}  // namespace

std::string json_report(const Study& study) {
  const std::vector<std::size_t> ranks = ranking(study);
  json report = {{"best_policy", ranks.empty() ? json() : json(study.plan.policies[ranks.front()])},
                 {"warnings", warnings(study)},
                 {"trace", json_of(study.trace)},
                 {"block_size", study.plan.settings.block_size},
                 {"pooled_hit_rate", study.outcomes.front().requests.empty() ? json() : json(study.pooled_hit_rate)}};
  if (study.plan.advice) add_advice(study, report);
  for (const Outcome& outcome : study.outcomes) {
    json& policy = report["policies"][outcome.policy] = json_of(figures_of(outcome));
    policy["unfinished_requests"] = outcome.unfinished;
    policy.update(json_of(outcome.total));
    policy["fetches"] = outcome.fetches;
    policy["fetched_tokens"] = outcome.fetched_tokens;
    if (outcome.drained_tokens > 0) policy["hits_kept_after_drain"] = outcome.kept_share();
    policy["prediction_accuracy"] = outcome.total.accuracy();
    for (const Traffic& worker : outcome.workers) policy["workers"].push_back(json_of(worker));
  }
  const bool has_target = study.plan.ttft_target_s > 0;
  for (const SweepPoint& point : study.sweep) report["sweep"].push_back(json_of(point, has_target));
  if (has_target) {
    const SweepPoint* smallest = study.smallest_fleet();
    report["smallest_fleet"] = smallest ? json_of(*smallest, has_target) : json();
  }
  return report.dump() + "\n";
}

}  // namespace kvatlas::sim
