#include "service/monitor/metrics.hpp"

#include <prometheus/counter.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>
#include <prometheus/text_serializer.h>

#include <cmath>

namespace kvatlas {
namespace {

using Labels = std::vector<prometheus::ClientMetric::Label>;

Labels with(Labels labels, const char* name, std::string_view value) {
  labels.push_back({name, std::string(value)});
  return labels;
}

/// The samples of one scrape. They are made from a report each time, so a worker's series end with the worker.
class Samples {
 public:
  /// A name that ends in _total is a counter.
  void add(std::string_view name, const char* help, const Labels& labels, double value) {
    const bool counter = name.ends_with("_total");
    prometheus::ClientMetric& metric =
        add_series(name, help, labels, counter ? prometheus::MetricType::Counter : prometheus::MetricType::Gauge);
    (counter ? metric.counter.value : metric.gauge.value) = value;
  }

  void add(const LatencyKind& kind, const Labels& labels, const LatencyHistogram& latency) {
    const std::string name = "proxy_" + std::string(kind.name) + "_seconds";
    auto& histogram = add_series(name, kind.help, labels, prometheus::MetricType::Histogram).histogram;
    histogram.sample_sum = latency.sum_s;
    for (std::size_t bucket = 0; bucket <= latency_bounds; ++bucket) {
      histogram.sample_count += latency.buckets.at(bucket);
      histogram.bucket.push_back({histogram.sample_count, bucket < latency_bounds ? kind.bound(bucket) : INFINITY});
    }
  }

  void move_to(std::vector<prometheus::MetricFamily>& all) {
    for (auto& [name, family] : families_) all.push_back(std::move(family));
  }

 private:
  prometheus::ClientMetric& add_series(std::string_view name, const char* help, const Labels& labels,
                                       prometheus::MetricType type) {
    auto family = families_.find(name);
    if (family == families_.end()) {
      family = families_.emplace(name, prometheus::MetricFamily{"kvatlas_" + std::string(name), help, type}).first;
    }
    prometheus::ClientMetric& metric = family->second.metric.emplace_back();
    metric.label = labels;
    return metric;
  }

  std::map<std::string, prometheus::MetricFamily, std::less<>> families_;
};

Labels labels_of(const SourceKey& key) {
  return {{"model", key.model},
          {"routing_group", key.routing_group},
          {"worker", key.worker},
          {"dp_rank", std::to_string(key.dp_rank)}};
}

void add_problems(Samples& out, const std::vector<Problem>& problems, const Labels& place) {
  std::set<std::string_view> seen;
  for (const Problem& problem : problems) {
    if (!seen.insert(problem.code).second) continue;
    out.add("problem", "A current problem; `kvatlas status` gives its cause and remedy",
            with(with(place, "code", problem.code), "severity", problem.severity()), 1);
  }
}

void add_feed(Samples& out, const SourceReport& source, const Labels& labels) {
  const FeedStatus& status = source.status;
  const SourceCounts& counts = source.counts;
  for (const SyncState state : {SyncState::exact, SyncState::recovering, SyncState::partial, SyncState::trimmed}) {
    out.add("worker_state", "1 for the worker's sync state", with(labels, "state", to_string(state)),
            state == status.state);
  }
  for (std::size_t tier = 0; tier < tier_count; ++tier) {
    const Labels of_tier = with(labels, "tier", tier_labels.at(tier));
    out.add("worker_blocks", "Blocks that the worker holds", of_tier, counts.blocks.at(tier));
    if (source.info.capacity_blocks.at(tier) == 0) continue;
    out.add("worker_capacity_blocks", "Blocks that the worker can hold", of_tier, source.info.capacity_blocks.at(tier));
  }
  const Rates& rates = source.info.rates;
  for (const auto& [from, rate] : {std::pair{"prefill", rates.prefill_tokens_per_s},
                                   {"cpu", rates.host_tokens_per_s},
                                   {"disk", rates.disk_tokens_per_s}}) {
    if (rate == 0) continue;
    out.add("worker_tokens_per_second", "How fast the worker says that it computes or loads a prompt",
            with(labels, "from", from), rate);
  }
  out.add("worker_orphan_blocks", "Blocks that wait for an unknown parent", labels, counts.orphan_blocks);
  out.add("worker_stored_blocks_total", "Blocks stored", labels, counts.stored_blocks);
  out.add("worker_removed_blocks_total", "Blocks removed", labels, counts.removed_blocks);
  out.add("worker_trimmed_blocks_total", "Blocks forgotten at the memory limit", labels, counts.trimmed_blocks);
  out.add("worker_refused_stores_total", "Stores that would give a block two places", labels, counts.refused_stores);
  out.add("worker_batches_total", "Batches of events received", labels, status.batches);
  out.add("worker_gaps_total", "Gaps in the sequence of batches", labels, status.gaps);
  out.add("worker_restarts_total", "Restarts of the worker", labels, status.restarts);
  out.add("worker_recoveries_total", "Snapshots and replays completed", labels, status.recoveries);
  out.add("worker_failed_recoveries_total", "Snapshots and replays given up", labels, status.failed_recoveries);
  out.add("worker_digest_mismatches_total", "Heartbeats that showed the index wrong", labels, status.digest_mismatches);
  out.add("worker_undecodable_total", "Messages that could not be decoded", labels, status.undecodable);
  for (const auto& [reason, count] : status.skipped) {
    out.add("worker_skipped_events_total", "Events that could not be used", with(labels, "reason", reason), count);
  }
}

void add_peer_traffic(Samples& out, const PeerTraffic& peers, const Labels& labels) {
  const char* help = "Fetches that this replica ordered at the worker, by how they ended";
  for (std::size_t outcome = 0; outcome < peers.fetches.size(); ++outcome) {
    if (outcome > 0 && peers.fetches.at(outcome) == 0) continue;
    out.add("worker_fetches_total", help, with(labels, "outcome", fetch_outcome_names.at(outcome)),
            peers.fetches.at(outcome));
  }
  out.add("worker_fetches_total", help, with(labels, "outcome", "unanswered"), peers.unanswered);
  out.add("worker_fetched_tokens_total", "Tokens that it fetched from peers", labels, peers.fetched_tokens);
  out.add("worker_lent_tokens_total", "Tokens that peers fetched from it", labels, peers.lent_tokens);
  if (peers.tokens_per_s == 0) return;
  out.add("worker_fetch_tokens_per_second", "The rate of its latest fetches", labels, peers.tokens_per_s);
}

void add_source(Samples& out, const SourceReport& source, Time now) {
  const Labels labels = labels_of(source.key());
  add_feed(out, source, labels);
  if (source.has_peers) add_peer_traffic(out, source.peers, labels);
  add_problems(out, source.problems, labels);
  out.add("worker_in_service", "0 while the worker gets no requests", labels, source.serving(now));
  out.add("worker_drained", "1 while the worker is drained", labels, source.drain.drained);
  out.add("worker_active_requests", "Requests in flight, from all replicas", labels, source.load.requests);
  out.add("worker_active_prefill_tokens", "Prompt tokens yet to be computed", labels, source.load.prefill_tokens);
  out.add("worker_requests_total", "Requests that this replica routed there", labels, source.traffic.requests);
  out.add("worker_prompt_tokens_total", "Their prompt tokens", labels, source.traffic.prompt_tokens);
  out.add("worker_cached_tokens_total", "Their prompt tokens that hit", labels, source.traffic.cached_tokens);
  for (std::size_t cause = 0; cause < miss_cause_count; ++cause) {
    out.add("worker_missed_tokens_total", "Their prompt tokens that missed",
            with(labels, "cause", to_string(static_cast<MissCause>(cause))), source.traffic.missed_tokens.at(cause));
  }
}

void add_model(Samples& out, const std::string& model, const Traffic& traffic) {
  const Labels labels{{"model", model}};
  out.add("requests_total", "Routed requests that have ended", labels, traffic.requests);
  out.add("text_requests_total", "Requests routed without tokens", labels, traffic.text_requests);
  out.add("prompt_tokens_total", "Prompt tokens", labels, traffic.prompt_tokens);
  out.add("cached_tokens_total", "Prompt tokens that hit", labels, traffic.cached_tokens);
  for (std::size_t cause = 0; cause < miss_cause_count; ++cause) {
    out.add("missed_tokens_total", "Prompt tokens that missed",
            with(labels, "cause", to_string(static_cast<MissCause>(cause))), traffic.missed_tokens.at(cause));
  }
  out.add("predictions_total", "Predictions compared with the engine's report", labels, traffic.compared_requests);
  out.add("exact_predictions_total", "Predictions equal to the engine's report", labels, traffic.exact_predictions);
  out.add("overpredicted_tokens_total", "Tokens predicted to hit that missed", labels, traffic.overpredicted_tokens);
  out.add("underpredicted_tokens_total", "Tokens predicted to miss that hit", labels, traffic.underpredicted_tokens);
}

void add_service(Samples& out, const Report& report) {
  add_problems(out, report.problems, {});
  out.add("ready", "1 while /ready answers 200", {}, report.ready);
  out.add("workers", "Known workers, counting each rank", {}, report.sources.size());
  out.add("other_replicas", "Replicas that share their load with this one", {}, report.other_replicas);
  out.add("index_bytes", "The index's memory", {}, report.index_bytes);
  out.add("index_limit_bytes", "The limit on the index's memory", {}, report.max_index_bytes);
  out.add("history_bytes", "The routing history's memory", {}, report.selector.history_bytes);
  out.add("reservations", "Requests whose load this replica holds", {}, report.selector.reservations);
  out.add("expired_reservations_total", "Reservations that were abandoned", {}, report.selector.expired_reservations);
  out.add("dropped_log_lines_total", "Lines lost from the logs and the trace", {}, report.dropped_log_lines);
  for (const BrokerReport& broker : report.brokers) {
    const Labels labels = with({}, "feed", broker.feed);
    out.add("broker_connected", "1 while the broker answers", labels, broker.connected);
    const char* help = "Messages from the broker that were not used";
    out.add("broker_unused_messages_total", help, with(labels, "reason", "undecodable"), broker.totals.undecodable);
    out.add("broker_unused_messages_total", help, with(labels, "reason", "refused"), broker.totals.refused);
    out.add("broker_unused_messages_total", help, with(labels, "reason", "late"), broker.totals.late);
  }
  const http::ServerStats& server = report.server;
  out.add("http_connections", "Open client connections", {}, server.connections);
  out.add("http_buffered_bytes", "Request bodies in memory", {}, server.buffered_bytes);
  out.add("http_refused_connections_total", "Connections over the limit", {}, server.refused_connections);
  out.add("http_refused_requests_total", "Requests that were malformed or over a limit", {}, server.refused_requests);
  out.add("http_slow_clients_total", "Clients cut off as slow", {}, server.slow_clients);
}

void add_proxy(Samples& out, const Report& report) {
  const RequestCounts& proxy = report.proxy;
  out.add("proxy_active_requests", "Requests in the proxy", {}, proxy.active_requests);
  for (const auto& [status, count] : proxy.replies) {
    out.add("proxy_requests_total", "Proxied requests that have ended; 499 is a client that left",
            {{"status", std::to_string(status)}}, count);
  }
  out.add("proxy_retries_total", "Requests sent to another worker", {}, proxy.retries);
  out.add("proxy_unserved_total", "Requests for which no worker was left", {}, proxy.unserved);
  out.add("proxy_hang_ups_total", "Clients that left before the end", {}, proxy.hang_ups);
  out.add("proxy_broken_replies_total", "Replies that a worker broke off", {}, proxy.broken_replies);
  const TokenizerStats& tokenizer = report.tokenizer;
  out.add("tokenizer_calls_total", "Calls for tokens", {}, tokenizer.calls);
  out.add("tokenizer_failures_total", "Calls for tokens that failed", {}, tokenizer.failures);
  out.add("tokenizer_fallbacks_total", "Requests left without tokens by a failure", {}, tokenizer.fallbacks);
  out.add("tokenizer_breaker_open", "1 while a tokenizer is only probed", {}, tokenizer.breaker_open);
  out.add("tokenizer_engine_tokens_total", "Tokens that engines tokenized for the router", {}, tokenizer.engine_tokens);
  out.add("tokenizer_remembered_tokens_total", "Prompt tokens known from the memo", {}, tokenizer.remembered_tokens);
  out.add("tokenizer_checks_total", "Prompts checked against whole tokenization", {}, tokenizer.checks);
  out.add("tokenizer_failed_checks_total", "Checks that found a difference", {}, tokenizer.failed_checks);
  out.add("tokenizer_memo_bytes", "Memory of the remembered prompts", {}, report.memo.bytes);
}

void add_queue(Samples& out, const Report& report) {
  const QueueTotals& totals = report.queue.totals;
  out.add("queue_bytes", "Memory of the waiting requests", {}, report.queue.bytes);
  out.add("queue_entered_total", "Requests that had to wait", {}, totals.entered);
  const char* help = "Requests that left the queue before their turn";
  out.add("queue_left_early_total", help, {{"cause", "timeout"}}, totals.overdue);
  out.add("queue_left_early_total", help, {{"cause", "queue_full"}}, totals.pushed_out);
  out.add("queue_left_early_total", help, {{"cause", "client_left"}}, totals.abandoned);
  for (const PoolReport& pool : report.pools) {
    const Labels labels{{"model", pool.name.model}, {"routing_group", pool.name.routing_group}};
    out.add("queue_requests", "Requests that wait at this replica", labels, pool.waiting.requests);
    out.add("queue_oldest_seconds", "How long the oldest has waited", labels, to_seconds(pool.waiting.longest_wait));
    out.add("pool_overcommitted", "1 while conversations outgrow the caches", labels, pool.is_overcommitted);
    // An autoscaler must not take "not measured yet" for "no workers".
    if (!pool.is_measured()) continue;
    out.add("pool_prefill_share", "The share of their time that the workers spend on prefill", labels,
            pool.prefill_share);
    out.add("workers_needed", "The workers that the traffic needs, counting each rank", labels, pool.workers_needed());
  }
}

void add_finished_requests(Samples& out, const Report& report) {
  for (const auto& [model, requests] : report.model_requests) {
    const Labels labels{{"model", model}};
    const RequestFigures& total = requests.total;
    out.add("proxy_finished_requests_total", "Proxied requests that were routed and have ended", labels,
            total.finished);
    out.add("proxy_failed_requests_total", "Those that failed, even if with status 200", labels, total.failed);
    for (std::size_t i = 0; i < latency_kinds.size(); ++i) out.add(latency_kinds.at(i), labels, total.latencies.at(i));
  }
  for (const auto& [key, worker] : report.worker_errors) {
    for (std::size_t kind = 0; kind < failure_kind_names.size(); ++kind) {
      if (worker.errors.at(kind) == 0) continue;
      const Labels labels = with(labels_of(key), "cause", failure_kind_names.at(kind));
      out.add("worker_errors_total", "Attempts that failed at the worker", labels, worker.errors.at(kind));
      out.add("worker_retries_total", "Those that then went to another worker", labels, worker.retries.at(kind));
    }
  }
}

}  // namespace

void RouteMeter::count(int status, Duration took) const {
  replies_.at(status < 400 ? 0 : status < 500 ? 1 : 2)->Increment();
  seconds_->Observe(std::chrono::duration<double>(took).count());
}

struct Metrics::Families {
  prometheus::Registry registry;
  prometheus::Family<prometheus::Counter>& replies =
      prometheus::BuildCounter().Name("kvatlas_http_requests_total").Help("Requests to the API").Register(registry);
  prometheus::Family<prometheus::Histogram>& seconds = prometheus::BuildHistogram()
                                                           .Name("kvatlas_http_request_duration_seconds")
                                                           .Help("From a whole request to its reply")
                                                           .Register(registry);
};

Metrics::Metrics() : families_(std::make_unique<Families>()) {}
Metrics::~Metrics() = default;

RouteMeter Metrics::meter(const std::string& route) {
  RouteMeter meter;
  std::size_t next = 0;
  for (const char* status : {"2xx", "4xx", "5xx"}) {
    meter.replies_.at(next++) = &families_->replies.Add({{"route", route}, {"status", status}});
  }
  meter.seconds_ = &families_->seconds.Add(
      {{"route", route}},
      prometheus::Histogram::BucketBoundaries{0.000025, 0.0001, 0.00025, 0.001, 0.005, 0.025, 0.25, 2.5});
  return meter;
}

std::string Metrics::render(const Report& report) const {
  Samples samples;
  add_service(samples, report);
  add_proxy(samples, report);
  add_queue(samples, report);
  add_finished_requests(samples, report);
  std::map<std::string, Traffic> models = report.selector.models;
  for (const SourceReport& source : report.sources) {
    add_source(samples, source, report.now);
    models.try_emplace(source.key().model);
  }
  for (const auto& [model, traffic] : models) add_model(samples, model, traffic);
  std::vector<prometheus::MetricFamily> families = families_->registry.Collect();
  samples.move_to(families);
  return prometheus::TextSerializer().Serialize(families);
}

}  // namespace kvatlas
