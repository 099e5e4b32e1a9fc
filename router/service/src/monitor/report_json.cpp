#include "report_json.hpp"

#include <algorithm>

#include "api/json_shapes.hpp"

namespace kvatlas::api {
namespace {

using Ranks = std::span<const SourceReport>;

double seconds(Duration duration) { return static_cast<double>(duration / std::chrono::milliseconds(1)) / 1000; }

Json age_json(const std::optional<Time>& time, Time now) {
  return time ? Json(seconds(std::max(now - *time, {}))) : Json();
}

Json text_or_null(const std::string& text) { return text.empty() ? Json() : Json(text); }

Json tiers_json(const std::array<std::uint64_t, tier_count>& blocks) {
  Json json;
  for (std::size_t tier = 0; tier < tier_count; ++tier) json[std::string(tier_labels.at(tier))] = blocks.at(tier);
  return json;
}

Json traffic_json(const Traffic& traffic) {
  Json json;
  json["requests"] = traffic.requests;
  json["text_requests"] = traffic.text_requests;
  json["prompt_tokens"] = traffic.prompt_tokens;
  json["cached_tokens"] = traffic.cached_tokens;
  json["unreported_cached_tokens"] = traffic.unreported_cached_tokens;
  json["hit_rate"] = traffic.hit_rate();
  json["hit_rate_is_predicted"] = traffic.hit_rate_is_predicted();
  for (std::size_t cause = 0; cause < miss_cause_count; ++cause) {
    json["missed_tokens"][std::string(to_string(static_cast<MissCause>(cause)))] = traffic.missed_tokens.at(cause);
  }
  const auto main_cause = main_miss_cause(traffic);
  json["main_miss_cause"] = main_cause ? Json(to_string(*main_cause)) : Json();
  json["compared_requests"] = traffic.compared_requests;
  json["exact_predictions"] = traffic.exact_predictions;
  json["overpredicted_tokens"] = traffic.overpredicted_tokens;
  json["underpredicted_tokens"] = traffic.underpredicted_tokens;
  json["accuracy"] = traffic.compared_requests > 0 ? Json(traffic.accuracy()) : Json();
  return json;
}

Json requests_json(const RequestFigures& figures) {
  Json json;
  json["finished"] = figures.finished;
  json["failed"] = figures.failed;
  for (std::size_t i = 0; i < latency_kinds.size(); ++i) {
    const LatencyHistogram& histogram = figures.latencies.at(i);
    Json& latency = json["latencies"][std::string(latency_kinds.at(i).name)];
    latency["count"] = histogram.count;
    for (const auto& [name, share] : {std::pair("p50_s", 0.5), std::pair("p90_s", 0.9), std::pair("p99_s", 0.99)}) {
      const std::optional<double> quantile = histogram.quantile(latency_kinds.at(i), share);
      latency[name] = quantile ? Json(*quantile) : Json();
    }
  }
  return json;
}

/// Null if no attempt has failed at that rank.
Json errors_json(const Report& report, const SourceKey& key) {
  const auto found = report.worker_errors.find(key);
  if (found == report.worker_errors.end()) return {};
  const WorkerErrors& worker = found->second;
  Json json;
  for (std::size_t kind = 0; kind < failure_kind_names.size(); ++kind) {
    if (worker.errors.at(kind) == 0) continue;
    const std::string cause(failure_kind_names.at(kind));
    json["by_cause"][cause] = worker.errors.at(kind);
    json["retries_by_cause"][cause] = worker.retries.at(kind);
  }
  json["recent"] = worker.recent;
  if (worker.last_time == Time{}) return json;
  json["last_cause"] = to_string(worker.last.kind);
  json["last_error"] = worker.last.text;
  json["last_error_s"] = age_json(worker.last_time, report.now);
  return json;
}

Json problem_json(const Problem& problem) {
  Json json;
  json["code"] = problem.code;
  json["severity"] = problem.severity();
  json["cause"] = problem.cause;
  json["remedy"] = problem.remedy;
  return json;
}

/// The feed's own last error, or else the first warning.
std::string last_error(const SourceReport& source) {
  if (!source.status.last_error.empty()) return source.status.last_error;
  const auto warning = std::ranges::find(source.problems, false, &Problem::notice);
  return warning == source.problems.end() ? "" : warning->cause;
}

void put_events(Json& json, const SourceReport& source) {
  const FeedStatus& status = source.status;
  json["batches"] = status.batches;
  json["stored_blocks"] = source.counts.stored_blocks;
  json["removed_blocks"] = source.counts.removed_blocks;
  json["trimmed_blocks"] = source.counts.trimmed_blocks;
  json["refused_stores"] = source.counts.refused_stores;
  json["gaps"] = status.gaps;
  json["restarts"] = status.restarts;
  json["recoveries"] = status.recoveries;
  json["failed_recoveries"] = status.failed_recoveries;
  json["digest_mismatches"] = status.digest_mismatches;
  json["undecodable"] = status.undecodable;
  json["skipped"] = Json::object();
  for (const auto& [reason, count] : status.skipped) json["skipped"][reason] = count;
}

/// Null for a rank without peers.
Json peers_json(const SourceReport& source) {
  if (!source.has_peers) return {};
  const PeerTraffic& peers = source.peers;
  Json json;
  json["address"] = source.info.peer.address.substr(0, source.info.peer.address.find('/'));
  json["fetches"]["unanswered"] = peers.unanswered;
  for (std::size_t outcome = 0; outcome < peers.fetches.size(); ++outcome) {
    json["fetches"][std::string(fetch_outcome_names.at(outcome))] = peers.fetches.at(outcome);
  }
  json["fetched_tokens"] = peers.fetched_tokens;
  json["lent_tokens"] = peers.lent_tokens;
  json["tokens_per_s"] = peers.tokens_per_s;
  return json;
}

Json rank_json(const SourceReport& source, const Report& report) {
  constexpr std::array health_names{"unchecked", "passing", "failing", "failing", "failing", "asleep"};
  Json json;
  json["dp_rank"] = source.key().dp_rank;
  json["state"] = to_string(source.status.state);
  json["block_size"] = source.info.block_size;
  json["blocks"] = tiers_json(source.counts.blocks);
  json["capacity_blocks"] = tiers_json(source.info.capacity_blocks);
  json["orphan_blocks"] = source.counts.orphan_blocks;
  json["resume_points"] = source.counts.resume_points;
  const Rates& rates = source.info.rates;
  json["tokens_per_s"] = {
      {"prefill", rates.prefill_tokens_per_s}, {"cpu", rates.host_tokens_per_s}, {"disk", rates.disk_tokens_per_s}};
  json["last_error"] = text_or_null(last_error(source));
  json["last_heard_s"] = age_json(source.status.last_heard, report.now);
  json["last_event_s"] = age_json(source.status.last_event, report.now);
  json["connected"] = source.status.connected;
  json["silent"] = source.status.silent;
  json["url"] = text_or_null(source.url);
  json["health"] = health_names.at(static_cast<std::size_t>(source.health));
  json["drained"] = source.drain.drained;
  json["in_service"] = source.serving(report.now);
  put_load(json, source.load);
  put_events(json, source);
  json["traffic"] = traffic_json(source.traffic);
  json["peers"] = peers_json(source);
  json["errors"] = errors_json(report, source.key());
  json["problems"] = Json::array();
  for (const Problem& problem : source.problems) json["problems"].push_back(problem_json(problem));
  return json;
}

/// The fields by which Dynamo's clients follow a registration.
void put_listeners(Json& json, Ranks ranks) {
  json["endpoints"] = Json::object();
  json["listeners"] = Json::object();
  json["status"] = "active";
  for (const SourceReport& source : ranks) {
    const bool pending = !source.status.connected && source.cache->feed() != FeedKind::none;
    if (pending) json["status"] = "pending";
    if (source.events.endpoint.empty()) continue;
    const std::string rank = std::to_string(source.key().dp_rank);
    json["endpoints"][rank] = source.events.endpoint;
    Json& listener = json["listeners"][rank];
    listener["endpoint"] = source.events.endpoint;
    listener["status"] = pending ? "pending" : "active";
    if (!source.status.last_error.empty()) listener["last_error"] = source.status.last_error;
  }
}

Json worker_json(Ranks ranks, const Report& report) {
  const FleetSource& first = ranks.front();
  Json json;
  json["instance_id"] = json["worker_id"] = worker_id_json(first);
  json["model_name"] = first.key().model;
  json["routing_group"] = first.key().routing_group;
  json["source"] = to_string(first.cache->feed());
  json["block_size"] = ranks.front().info.block_size;
  json["url"] = text_or_null(first.url);
  json["role"] = to_string(first.role);
  json["adapters"] = first.knows_adapters() ? Json(first.adapters()) : Json();
  json["healthy"] =
      std::ranges::none_of(ranks, [](const SourceReport& rank) { return rank.unhealthy() || rank.awaits_check; });
  json["drained"] = std::ranges::all_of(ranks, [](const SourceReport& rank) { return rank.drain.drained; });
  put_listeners(json, ranks);
  for (const SourceReport& source : ranks) json["ranks"].push_back(rank_json(source, report));
  return json;
}

Json worker_list(const Report& report, const std::function<bool(const SourceKey&)>& wanted) {
  Json workers = Json::array();
  for (auto first = report.sources.begin(); first != report.sources.end();) {
    const SourceKey& key = first->key();
    const auto end = std::find_if(first, report.sources.end(), [&](const SourceReport& source) {
      const SourceKey& other = source.key();
      return other.worker != key.worker || other.model != key.model || other.routing_group != key.routing_group;
    });
    if (wanted(key)) workers.push_back(worker_json({first, end}, report));
    first = end;
  }
  return workers;
}

Json departure_list(const Report& report) {
  Json departures = Json::array();
  for (const Departure& departure : report.departures) {
    const SourceKey& key = departure.key;
    Json& json = departures.emplace_back();
    json["model_name"] = key.model;
    json["routing_group"] = key.routing_group;
    json["worker_id"] = departure.integer_id ? Json::parse(key.worker) : Json(key.worker);
    json["dp_rank"] = key.dp_rank;
    json["url"] = text_or_null(departure.url);
    json["how"] = departure.how;
    json["age_s"] = age_json(departure.time, report.now);
    json["last_heard_s"] = age_json(departure.last_heard, report.now);
    json["errors"] = errors_json(report, key);
  }
  return departures;
}

Json pool_list(const Report& report) {
  Json pools = Json::array();
  for (const PoolReport& pool : report.pools) {
    const auto if_measured = [&](double value) { return pool.is_measured() ? Json(value) : Json(); };
    Json& json = pools.emplace_back();
    json["model_name"] = pool.name.model;
    json["routing_group"] = pool.name.routing_group;
    json["workers"] = pool.workers;
    json["workers_needed"] = if_measured(pool.workers_needed());
    json["waiting_requests"] = pool.waiting.requests;
    json["longest_wait_s"] = seconds(pool.waiting.longest_wait);
    json["overcommitted"] = pool.is_overcommitted;
    json["prefill_share"] = if_measured(pool.prefill_share);
    json["best_prefill_share"] = if_measured(pool.best_prefill_share);
    json["recomputed_share"] = pool.recomputed_share;
    json["mean_pause_s"] = pool.mean_pause_s;
    json["cache_tokens"] = pool.cache_tokens;
  }
  return pools;
}

Json problem_list(const Report& report) {
  Json problems = Json::array();
  for (const bool notices : {false, true}) {
    for (const Problem& problem : report.problems) {
      if (problem.notice == notices) problems.push_back(problem_json(problem));
    }
    for (const SourceReport& source : report.sources) {
      for (const Problem& problem : source.problems) {
        if (problem.notice == notices) put_source(problems.emplace_back(problem_json(problem)), source);
      }
    }
  }
  return problems;
}

Json decision_list(const Report& report, const Selector& selector) {
  Json decisions = Json::array();
  const auto& sources = report.view->sources;
  for (const RecentDecision& recent : selector.recent_decisions()) {
    Json& json = decisions.emplace_back();
    const auto source = std::ranges::lower_bound(sources, recent.source, {}, &FleetSource::key);
    const bool present = source != sources.end() && (*source)->key() == recent.source;
    json["worker_id"] = present ? worker_id_json(**source) : Json(recent.source.worker);
    json["dp_rank"] = recent.source.dp_rank;
    json["model_name"] = recent.source.model;
    json["age_s"] = age_json(recent.time, report.now);
    json["request_id"] = recent.request_id;
    json["text_only"] = recent.text_only;
    json["reported_cached_tokens"] = recent.reported_cached_tokens ? Json(*recent.reported_cached_tokens) : Json();
    put_decision(json, recent.decision);
    put_load(json, recent.load);
  }
  return decisions;
}

Json timeline(const Report& report, const Selector& selector) {
  Json samples = Json::array();
  for (const TrafficSample& sample : selector.timeline()) {
    samples.emplace_back(traffic_json(sample.total))["age_s"] = age_json(sample.time, report.now);
  }
  return samples;
}

}  // namespace

std::string workers_json(const Report& report, const std::function<bool(const SourceKey&)>& wanted) {
  return to_text(worker_list(report, wanted));
}

std::string status_json(const Report& report, const Selector& selector) {
  Json json;
  json["ready"] = report.ready;
  json["uptime_s"] = seconds(report.uptime);
  json["policy"] = to_string(report.policy);
  json["index_bytes"] = report.index_bytes;
  json["max_index_bytes"] = report.max_index_bytes;
  json["other_replicas"] = report.other_replicas;
  json["reservations"] = report.selector.reservations;
  json["brokers"] = Json::array();
  for (const BrokerReport& broker : report.brokers) {
    Json& entry = json["brokers"].emplace_back();
    entry["feed"] = broker.feed;
    entry["url"] = broker.url;
    entry["connected"] = broker.connected;
  }
  json["tokenizer"]["failing"] = report.tokenizer.failing;
  json["tokenizer"]["fallbacks"] = report.tokenizer.fallbacks;
  json["tokenizer"]["untokenizable"] = report.tokenizer.untokenizable;
  json["workers"] = worker_list(report, [](const SourceKey&) { return true; });
  json["departed_workers"] = departure_list(report);
  json["pools"] = pool_list(report);
  json["problems"] = problem_list(report);
  json["traffic"] = traffic_json(report.selector.total);
  json["recent_traffic"] = traffic_json(report.recent);
  json["models"] = Json::object();
  for (const auto& [model, traffic] : report.selector.models) json["models"][model] = traffic_json(traffic);
  json["recent_requests"] = requests_json(report.recent_requests);
  Json& by_model = json["recent_requests_by_model"] = Json::object();
  for (const auto& [model, requests] : report.model_requests) by_model[model] = requests_json(requests.recent);
  json["decisions"] = decision_list(report, selector);
  json["timeline"] = timeline(report, selector);
  return to_text(json);
}

}  // namespace kvatlas::api
