#include "monitor.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "service/workers/worker_spec.hpp"

namespace kvatlas {
namespace {

constexpr Duration recent_window = std::chrono::minutes(5);
/// A worker that is just connecting shows a problem for a moment, which is not worth a line.
constexpr unsigned looks_before_logging = 2;

Traffic since(Traffic now, const Traffic& before) {
  for (const auto field : {&Traffic::requests, &Traffic::text_requests, &Traffic::prompt_tokens,
                           &Traffic::cached_tokens, &Traffic::compared_requests, &Traffic::exact_predictions,
                           &Traffic::overpredicted_tokens, &Traffic::underpredicted_tokens}) {
    now.*field -= before.*field;
  }
  for (std::size_t i = 0; i < miss_cause_count; ++i) now.missed_tokens.at(i) -= before.missed_tokens.at(i);
  return now;
}

}  // namespace

Report Monitor::report() {
  // Held throughout, so that the diagnosis never sees a counter go back.
  const std::lock_guard lock(diagnosis_mutex_);
  Report report{.now = Clock::now(), .policy = selector_.policy(), .view = fleet_.view()};
  report.index_bytes = fleet_.catalog().memory_bytes();
  report.max_index_bytes = fleet_.catalog().limits().max_index_bytes;

  Traffic earlier;
  for (const TrafficSample& sample : selector_.timeline()) {
    if (report.now - sample.time >= recent_window) earlier = sample.total;
  }
  report.selector = selector_.statistics();
  report.recent = since(report.selector.total, earlier);

  std::map<SourceId, const Traffic*> traffic;
  for (const SourceTraffic& each : report.selector.sources) traffic[each.source] = &each.traffic;
  for (const FleetSource* source : report.view->sources) {
    const CatalogSource& cache = *source->cache;
    const Traffic* served = traffic[cache.id()];
    report.sources.push_back({*source, cache.info(), cache.status(), cache.counts(), selector_.load(cache.id()),
                              served != nullptr ? *served : Traffic{}});
    report.sources.back().feed_cut = false;  // the diagnosis decides that anew
  }
  complete_(report);
  diagnosis_.examine(report);
  return report;
}

void Monitor::watch() {
  const Report now = report();
  const std::lock_guard lock(log_mutex_);
  std::map<Topic, unsigned> looks;
  const auto note = [&](const std::string& place, const Problem& problem) {
    const Topic topic{place, problem.code};
    if (problem.notice || !looks.emplace(topic, std::min(looks_[topic], looks_before_logging) + 1).second) return;
    if (looks[topic] == looks_before_logging)
      log::warn("{}: {} [{}]. {}", place, problem.cause, problem.code, problem.remedy);
  };
  std::set<SourceId> cut;
  for (const Problem& problem : now.problems) note("service", problem);
  for (const SourceReport& source : now.sources) {
    if (source.feed_cut) cut.insert(source.id());
    for (const Problem& problem : source.problems) note(describe(source.key()), problem);
  }
  for (const auto& [topic, count] : looks_) {
    if (count >= looks_before_logging && !looks.contains(topic))
      log::info("{}: [{}] has ended", topic.first, topic.second);
  }
  looks_ = std::move(looks);
  fleet_.set_cut_feeds(std::move(cut));
}

}  // namespace kvatlas
