#include "monitor.hpp"

namespace kvatlas {
namespace {

constexpr Duration recent_window = std::chrono::minutes(5);

Traffic since(Traffic now, const Traffic& before) {
  for (const auto field :
       {&Traffic::requests, &Traffic::text_requests, &Traffic::prompt_tokens, &Traffic::cached_tokens,
        &Traffic::unreported_cached_tokens, &Traffic::compared_requests, &Traffic::exact_predictions,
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

  std::map<SourceId, const SourceTraffic*> traffic;
  for (const SourceTraffic& each : report.selector.sources) traffic[each.source] = &each;
  for (const FleetSource* source : report.view->sources) {
    const CatalogSource& cache = *source->cache;
    const SourceTraffic* served = traffic[cache.id()];
    report.sources.push_back({*source, cache.info(), cache.status(), cache.counts(), selector_.load(cache.id()),
                              served != nullptr ? served->traffic : Traffic{},
                              served != nullptr ? served->peers : PeerTraffic{}});
    report.sources.back().feed_cut = false;  // the diagnosis decides that anew
  }
  complete_(report);
  diagnosis_.examine(report);
  return report;
}

void Monitor::watch() {
  const Report now = report();
  const std::lock_guard lock(log_mutex_);
  log_.look(now);
  std::set<SourceId> cut;
  for (const SourceReport& source : now.sources) {
    if (source.feed_cut) cut.insert(source.id());
  }
  fleet_.set_cut_feeds(std::move(cut));
}

}  // namespace kvatlas
