#include "root_causes.hpp"

#include <algorithm>

namespace kvatlas {
namespace {

using Codes = std::initializer_list<std::string_view>;

bool has(const std::vector<Problem>& problems, Codes codes) {
  return std::ranges::find_first_of(problems, codes, {}, &Problem::code) != problems.end();
}

void drop(std::vector<Problem>& problems, Codes codes) {
  std::erase_if(problems, [&](const Problem& problem) { return std::ranges::count(codes, problem.code) > 0; });
}

void keep_root_cause(SourceReport& source, bool broker_down) {
  auto& problems = source.problems;
  // Whatever else is wrong with a pod that is being deleted is to be expected.
  if (has(problems, {"terminating"}))
    std::erase_if(problems, [](const Problem& problem) { return problem.code != "terminating"; });
  const bool engine_down = has(problems, {"unhealthy"});
  const bool link_down = broker_down || has(problems, {"not_connected", "silent"});
  if (engine_down) drop(problems, {"not_connected", "silent", "no_events", "events_stopped", "ejected"});
  // A relay reports that it has lost its engine, which the health check has said already.
  if (engine_down && !source.info.in_engine) drop(problems, {"reported"});
  // What a publisher last reported may have ended since.
  if (has(problems, {"silent"})) drop(problems, {"reported"});
  if (has(problems, {"reported"})) drop(problems, {"no_events", "events_stopped"});
  if (engine_down || link_down) drop(problems, {"recovery_failing"});
  if (engine_down || link_down || has(problems, {"recovery_failing", "trimmed", "duplicate_id"})) {
    drop(problems, {"unknown_parents", "history_missing"});
  }
}

}  // namespace

bool broker_is_down(const Report& report, FeedKind feed) {
  return std::ranges::any_of(
      report.brokers, [&](const BrokerReport& broker) { return broker.feed == to_string(feed) && !broker.connected; });
}

void keep_root_causes(Report& report) {
  for (SourceReport& source : report.sources) keep_root_cause(source, broker_is_down(report, source.cache->feed()));

  auto& problems = report.problems;
  if (has(problems, {"broker_unreachable", "discovery_failed"})) drop(problems, {"no_workers"});
  if (std::ranges::any_of(report.sources, &SourceReport::feed_cut)) drop(problems, {"predictions_wrong"});
  const auto can_tokenize = [](const SourceReport& source) { return source.in_service() || source.is_leaving(); };
  if (!report.has_tokenizer_url && std::ranges::none_of(report.sources, can_tokenize))
    drop(problems, {"tokenizer_down"});
}

}  // namespace kvatlas
