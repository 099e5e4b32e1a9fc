#include "request_stats.hpp"

#include <algorithm>

#include "request_outcome.hpp"

namespace kvatlas {
namespace {

/// A request may end on a worker that is newer than the report which is being filled.
constexpr Duration least_lifetime = std::chrono::minutes(1);

void observe(RequestFigures& figures, Latency latency, std::optional<Duration> took) {
  if (!took) return;
  const auto index = static_cast<std::size_t>(latency);
  const double seconds = to_seconds(*took);
  std::size_t bucket = 0;
  while (bucket < latency_bounds && seconds > latency_kinds.at(index).bound(bucket)) ++bucket;
  LatencyHistogram& histogram = figures.latencies.at(index);
  ++histogram.buckets.at(bucket);
  ++histogram.count;
  histogram.sum_s += seconds;
}

RequestFigures figures_of(const RequestRecord& record) {
  RequestFigures figures{.finished = 1, .failed = has_failed(record)};
  if (!record.source) return figures;
  observe(figures, Latency::routing, record.routing);
  observe(figures, Latency::tokenizing, record.tokenizing);
  observe(figures, Latency::queue, record.queued);
  // A worker that fails at once must not make its model look fast.
  if (has_failed(record)) return figures;
  observe(figures, Latency::first_token, record.first_output);
  observe(figures, Latency::output_token, time_per_output_token(record));
  if (has_succeeded(record)) observe(figures, Latency::whole, record.total);
  return figures;
}

}  // namespace

void RequestStats::add(const RequestRecord& record) {
  const RequestFigures figures = figures_of(record);
  const Time now = record.arrived + record.total;
  const std::lock_guard lock(mutex_);
  if (record.source) {
    Model& model = models_[record.source->model];
    model.total += figures;
    model.recent.at(now) += figures;
    model.last_time = now;
  } else {
    unrouted_.at(now) += figures;
  }
  for (const FailedAttempt& attempt : record.failed_attempts) {
    const Failure& failure = attempt.failure;
    const auto kind = static_cast<std::size_t>(failure.kind);
    Worker& worker = workers_[attempt.source];
    ++worker.errors.errors.at(kind);
    worker.errors.retries.at(kind) += attempt.retried ? 1 : 0;
    // The router's own failures are counted under their cause, but `status` does not show them as the worker's.
    if (failure.kind == FailureKind::router) continue;
    worker.errors.last = {failure.kind, failure_text(failure, Audience::administrator), failure.status};
    worker.errors.last_time = now;
    ++worker.recent.at(now);
  }
}

void RequestStats::fill(Report& report) {
  std::set<std::string_view> models;
  std::set<SourceKey> departed;
  for (const SourceReport& source : report.sources) models.insert(source.key().model);
  for (const Departure& departure : report.departures) {
    models.insert(departure.key.model);
    departed.insert(departure.key);
  }
  const auto old = [&](Time time) { return report.now - time >= least_lifetime; };

  const std::lock_guard lock(mutex_);
  std::erase_if(models_,
                [&](const auto& entry) { return old(entry.second.last_time) && !models.contains(entry.first); });
  std::erase_if(workers_, [&](const auto& entry) {
    return old(entry.second.errors.last_time) && !departed.contains(entry.first) &&
           !std::ranges::binary_search(report.sources, entry.first, {}, &SourceReport::key);
  });
  report.recent_requests = unrouted_.sum(report.now);
  for (const auto& [name, model] : models_) {
    const ModelRequests& requests = report.model_requests[name] = {model.total, model.recent.sum(report.now)};
    report.recent_requests += requests.recent;
  }
  for (const auto& [key, worker] : workers_) {
    (report.worker_errors[key] = worker.errors).recent = worker.recent.sum(report.now);
  }
}

}  // namespace kvatlas
