#include "diagnosis.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "peer_problems.hpp"
#include "remedies.hpp"
#include "root_causes.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

constexpr Duration lately = 1min;
/// A feed counts as stalled when this many requests have stored blocks, and no batch has followed for this long.
constexpr std::uint64_t stall_requests = 3;
constexpr Duration stall_after = 3s;
/// A cause of misses is named once it costs this share of the prompt tokens, over at least this many requests.
constexpr double notable_share = 0.1;
constexpr std::uint64_t notable_requests = 10;

void add(std::vector<Problem>& problems, std::string_view code, std::string cause, std::string_view remedy,
         bool notice = false) {
  problems.push_back({code, std::move(cause), std::string(remedy), notice});
}

std::string with_detail(std::string text, const std::string& detail) {
  return detail.empty() ? text : text + ": " + detail;
}

/// Feeds and publishers word their faults as "cause; remedy".
Problem split_problem(std::string_view code, const std::string& text) {
  const std::size_t split = text.find("; ");
  if (split == std::string::npos) return {code, text};
  std::string remedy = text.substr(split + 2);
  if (!remedy.empty() && remedy[0] >= 'a' && remedy[0] <= 'z') remedy[0] += 'A' - 'a';
  return {code, text.substr(0, split), std::move(remedy)};
}

/// Skips that a healthy engine causes in normal operation.
bool is_routine_skip(std::string_view reason) {
  return reason == "other_cache_group" || reason == "other_owner" || reason == "partial_block" || reason == "duplicate";
}

std::string_view cause_of_silence(const SourceReport& source) {
  if (source.info.in_engine) return "its heartbeats have stopped";
  return source.status.said_goodbye ? "its relay was shut down" : "its relay's heartbeats have stopped";
}

void examine_engine(SourceReport& source) {
  if (source.readiness == Readiness::terminating) {
    add(source.problems, "terminating", "its pod is being deleted", "It gets no new requests, and leaves with its pod",
        true);
  } else if (source.health == Health::asleep) {
    add(source.problems, "asleep", fmt::format("the engine at {} is asleep", source.url),
        "It gets requests again once it is woken", true);
  } else if (source.unhealthy()) {
    add(source.problems, "unhealthy",
        with_detail(fmt::format("{} fails its health check", source.url), source.health_error),
        "It gets no requests until a check passes. Check that the engine is up and that the URL is right");
  } else if (source.readiness == Readiness::unready) {
    add(source.problems, "not_ready", "Kubernetes says that its pod is not ready",
        "It keeps its blocks, and gets requests again when the pod is ready. `kubectl describe pod` shows why it is "
        "not");
  } else if (source.serves_other_model()) {
    const std::string served = source.models->names.empty() ? "" : *source.models->names.begin();
    add(source.problems, "wrong_model",
        fmt::format("worker {} serves \"{:.512}\", not \"{}\"", source.key().worker, served, source.key().model),
        "Use the engine's own name in --model or in the registration, or add this one to the engine's served model "
        "names",
        !source.engine->checks_model_name);
  } else if (source.ejected_for) {
    add(source.problems, "ejected",
        fmt::format("{} fails requests that should succeed: {}", source.url, source.ejected_for->text),
        "It gets no requests until a probe succeeds. Look at the engine's log");
  } else if (source.stalled) {
    add(source.problems, "stalled", fmt::format("{} has had no output for its requests or for a probe", source.url),
        "New prompts avoid it. It may only be busy; if it stays silent while its siblings answer, it is ejected", true);
  }
  if (source.awaits_check) {
    add(source.problems, "not_checked",
        fmt::format("its relay is up, but {} has not passed a health check", source.url),
        "It gets requests once the engine has started", true);
  }
  if (!source.url.empty() && !source.server) {
    add(source.problems, "bad_url", fmt::format("\"{}\" is not an HTTP URL, so the proxy cannot use it", source.url),
        "Give the worker a URL like http://host:8000");
  }
  if (!source.info.problem.empty()) source.problems.push_back(split_problem("reported", source.info.problem));
}

void examine_block_sizes(Report& report) {
  for (SourceReport& source : report.sources) {
    const SourceKey& key = source.key();
    const auto& sizes = report.view->pool(key.model, key.routing_group)->index->block_sizes();
    const auto other = std::ranges::find_if(sizes, [&](std::uint32_t size) { return size != source.info.block_size; });
    if (source.info.block_size == 0 || sizes.size() < 2) continue;
    add(source.problems, "mixed_block_sizes",
        fmt::format("its block size is {}, and other workers of the model have {}", source.info.block_size, *other),
        "Queries by tokens still work, but a query by hash matches only one size. Give all engines the same block size",
        true);
  }
}

void examine_models(Report& report) {
  if (report.sources.empty()) {
    if (!report.departures.empty()) {
      add(report.problems, "no_workers", "every worker has left", "Start the workers again, or register new ones");
      return;
    }
    add(report.problems, "no_workers", "no worker is known",
        report.brokers.empty() ? "Name workers with POST /register, --workers or the configuration file, or give --nats"
                               : "Check that the workers publish to the same broker, namespace and subject");
    return;
  }
  for (const auto& asked : report.unknown_models) {
    if (report.now - asked.last > lately || report.view->pool(asked.model, asked.routing_group) != nullptr) continue;
    const SourceKey& served = report.sources.front().key();
    const bool has_left = std::ranges::any_of(report.departures, [&](const Departure& departure) {
      return departure.key.model == asked.model && departure.key.routing_group == asked.routing_group;
    });
    add(report.problems, "unknown_model",
        fmt::format("{} request{} asked for model \"{}\" in routing group \"{}\", which no worker serves",
                    asked.requests, asked.requests == 1 ? "" : "s", asked.model, asked.routing_group),
        has_left
            ? "Its last worker has left. Start one again"
            : fmt::format("Use one spelling in clients and workers. Workers serve, for example, \"{}\" in group \"{}\"",
                          served.model, served.routing_group));
  }
}

void examine_traffic(Report& report) {
  if (!report.own_failure.empty()) {
    add(report.problems, "router_starved", "the router " + report.own_failure,
        "No worker is at fault. Raise the router's limit on open files, or lower --max-connections");
  }
  const auto ignored = std::ranges::find(report.sources, true, &SourceReport::checks_ignored);
  if (ignored != report.sources.end()) {
    add(report.problems, "health_checks_ignored",
        fmt::format("most workers of model \"{}\" fail their health checks: {}", ignored->key().model,
                    ignored->health_error),
        "They get requests for as long as they serve them. If they are only slow to answer, raise --health-timeout");
  }
  // A worker of another model refuses to tokenize too, and that has a problem of its own.
  if (report.tokenizer.failing && std::ranges::none_of(report.sources, &SourceReport::serves_other_model)) {
    add(report.problems, "tokenizer_down",
        with_detail("prompts cannot be tokenized, so they are routed by the history of their text",
                    report.tokenizer.last_error),
        report.has_tokenizer_url ? "Check the server at --tokenizer-url, and the engines' API key"
                                 : "Check /tokenize on the workers and the engines' API key, or give --tokenizer-url");
  }
  if (!report.tokenizer.render_remedy.empty()) {
    add(report.problems, "render_route_off",
        "a worker's render routes are off, so prompts are routed by the history of their text",
        report.tokenizer.render_remedy, true);
  }
  for (const auto& [model, difference] : report.memo.differences) {
    add(report.problems, "tokenizing_whole",
        fmt::format("prompts of model \"{}\" are tokenized whole for now, which is slower: {}", model, difference),
        "Nothing, unless it recurs. Then check that the model's workers all have the same chat template", true);
  }
  const Traffic& recent = report.recent;
  if (recent.requests < notable_requests || recent.prompt_tokens == 0) return;
  const auto share = [&](std::uint64_t tokens) {
    return static_cast<double>(tokens) / static_cast<double>(recent.prompt_tokens);
  };
  const auto missed = [&](MissCause cause) { return share(recent.missed_tokens.at(static_cast<std::size_t>(cause))); };
  if (const double evicted = missed(MissCause::evicted); evicted >= notable_share) {
    add(report.problems, "caches_too_small",
        fmt::format("{:.0f}% of recent prompt tokens had been cached, but were evicted before their reuse",
                    evicted * 100),
        "Add cache: more workers, or a host or disk tier. `kvatlas simulate` on a --trace-out file shows how much");
  }
  if (const double passed = missed(MissCause::passed_over); passed >= notable_share) {
    add(report.problems, "passed_over",
        fmt::format("{:.0f}% of recent prompt tokens were cached on a worker that was passed over", passed * 100),
        report.policy == PolicyKind::standard ? "The holders were too busy. Add workers" : "Use --policy default",
        true);
  }
  if (const double wrong = share(recent.overpredicted_tokens); wrong >= notable_share) {
    add(report.problems, "predictions_wrong",
        fmt::format("the engines missed {:.0f}% of recent prompt tokens that were predicted to hit", wrong * 100),
        "Check that each worker's URL and event endpoint belong to the same engine, and that the tokenizer is theirs");
  }
}

}  // namespace

std::optional<MissCause> main_miss_cause(const Traffic& traffic) {
  auto missed = traffic.missed_tokens;
  missed[static_cast<std::size_t>(MissCause::never_seen)] = 0;
  const auto largest = std::ranges::max_element(missed);
  if (*largest == 0) return std::nullopt;
  return static_cast<MissCause>(largest - missed.begin());
}

bool Diagnosis::Counter::rose_lately(std::uint64_t value, Time now) {
  if (value > value_) rose_ = now;
  value_ = value;
  return rose_ && now - *rose_ < lately;
}

void Diagnosis::examine_link(SourceReport& source, History& history, const Report& report) {
  const FeedKind feed = source.cache->feed();
  const FeedStatus& status = source.status;
  auto& problems = source.problems;
  const std::string_view enable_events = remedy::for_missing_events(source);
  if (status.batches != history.batches) {
    history.batches = status.batches;
    history.traffic_at_batch = source.traffic;
    history.batch_due.reset();
  }
  const Traffic& before = history.traffic_at_batch;
  const std::uint64_t requests = source.traffic.requests - before.requests;
  const auto computed = [](const Traffic& traffic) { return traffic.prompt_tokens - traffic.cached_tokens; };
  // Each request may compute up to a block, such as its last one again, without storing any.
  const bool stored = computed(source.traffic) - computed(before) > requests * source.info.block_size;
  if (requests >= stall_requests && stored && !history.batch_due) history.batch_due = report.now;
  const bool stalled = history.batch_due && report.now - *history.batch_due >= stall_after;

  if (feed == FeedKind::none) {
    add(problems, "no_feed", "it has no event feed, so its scores are 0 and it is routed from history",
        remedy::for_no_feed(report), true);
  } else if (broker_is_down(report, feed)) {
    source.feed_cut = true;
  } else if (feed == FeedKind::nats && status.silent) {
    add(problems, "silent", std::string(cause_of_silence(source)), remedy::for_silence(source, report.now));
  } else if (feed == FeedKind::zmq && !status.connected) {
    source.feed_cut = true;
    const std::string plain = fmt::format("no engine is connected at {}", source.events.endpoint);
    problems.push_back(split_problem("not_connected", status.last_error.empty() ? plain : status.last_error));
    if (problems.back().remedy.empty()) problems.back().remedy = enable_events;
  } else if (feed == FeedKind::zmq && status.batches == 0 && status.undecodable == 0) {
    source.feed_cut = stalled;
    add(problems, "no_events",
        requests == 0
            ? fmt::format("{} is connected, but no event has come yet", source.events.endpoint)
            : fmt::format("it has served {} requests, but no event has come from {}", requests, source.events.endpoint),
        requests == 0 ? fmt::format("An idle engine sends none. Otherwise: {}", enable_events)
                      : std::string(enable_events),
        requests == 0);
  } else if (stalled && !(feed == FeedKind::nats && source.info.in_engine)) {
    // An engine's own heartbeat proves that it has sent all it had.
    source.feed_cut = true;
    add(problems, "events_stopped", fmt::format("it has served {} requests since its last event", requests),
        enable_events);
  }
  if (status.duplicate) {
    add(problems, "duplicate_id", "two live publishers use this worker id",
        "Give each worker and rank an id of its own");
  }
}

void Diagnosis::examine_events(SourceReport& source, History& history, Time now) {
  const FeedStatus& status = source.status;
  const SourceCounts& counts = source.counts;
  auto& problems = source.problems;
  // While nothing has ever been stored, an old fault is still the explanation.
  const auto current = [&](Counter& counter, std::uint64_t value) {
    return counter.rose_lately(value, now) || (value > 0 && counts.stored_blocks == 0);
  };
  if (current(history.undecodable, status.undecodable)) {
    add(problems, "undecodable",
        with_detail(fmt::format("{} messages could not be decoded", status.undecodable), status.last_error),
        "Check that the endpoint carries KV events, and that docs/compatibility.md lists the engine's version");
  }
  std::uint64_t skipped = 0;
  std::string reasons;
  for (const auto& [reason, count] : status.skipped) {
    if (count == 0 || (is_routine_skip(reason) && counts.stored_blocks > 0)) continue;
    skipped += count;
    reasons += fmt::format("{}{} {}", reasons.empty() ? "" : ", ", count, reason);
  }
  if (current(history.skipped, skipped)) {
    add(problems, "skipped_events", "events could not be used: " + reasons,
        "docs/compatibility.md explains each reason");
  }
  const bool has_orphans =
      history.dropped_orphans.rose_lately(counts.dropped_orphan_blocks, now) || counts.orphan_blocks > 0;
  if (status.state == SyncState::partial && status.batches > 0 && source.cache->prompt_listener()) {
    // Orphans are how a warm cache looks until a prompt that is routed there explains them.
    add(problems, "history_missing",
        "its cache holds blocks whose events were never seen, so the router is learning them from the prompts that it "
        "sends there",
        remedy::for_warm_cache(source), true);
  } else if (has_orphans) {
    add(problems, "unknown_parents",
        fmt::format("{} blocks wait for an unknown parent, and {} were given up; prompts through them score low",
                    counts.orphan_blocks, counts.dropped_orphan_blocks),
        remedy::for_missing_history(source));
  } else if (status.state == SyncState::partial && status.batches > 0 && !status.silent) {
    add(problems, "history_missing", "some of its events were never seen or cannot be checked, so scores may be low",
        remedy::for_missing_history(source), true);
  }
  if (history.failed_recoveries.rose_lately(status.failed_recoveries, now) && status.state != SyncState::exact) {
    add(problems, "recovery_failing",
        with_detail(fmt::format("{} attempts to recover its state have failed", status.failed_recoveries),
                    status.last_error),
        remedy::for_failing_recovery(source));
  }
  if (status.state == SyncState::trimmed) {
    add(problems, "trimmed",
        fmt::format("the index is at its memory limit, and forgot {} of its blocks", counts.trimmed_blocks),
        "Raise --max-index-bytes, or split the models over replicas with --models");
  }
}

void Diagnosis::examine_hits(SourceReport& source, History& history, Time now) {
  const Traffic& traffic = source.traffic;
  const bool goes_on = history.unreported_hits.rose_lately(traffic.unreported_cached_tokens, now);
  const bool none_reported = traffic.unreported_cached_tokens == traffic.cached_tokens;
  if (!traffic.hit_rate_is_predicted() || !(goes_on || none_reported)) return;
  add(source.problems, "hits_not_reported",
      fmt::format("the engine has {}, so its hit rate is the router's prediction",
                  none_reported ? "not reported a cache hit" : "reported only some of its cache hits"),
      "Start vLLM with --enable-prompt-tokens-details or SGLang with --enable-cache-report, and ask for usage in "
      "streams. If that is done, the predicted hits did not happen",
      true);
}

void Diagnosis::examine_brokers(Report& report) {
  for (const BrokerReport& broker : report.brokers) {
    auto& [undecodable, refused] = broker_counters_[broker.feed];
    const SyncTotals& totals = broker.totals;
    if (!broker.connected && &broker == &report.brokers.front()) {
      add(report.problems, "broker_unreachable",
          with_detail(fmt::format("the broker at {} does not answer", broker.url), broker.last_error),
          "Requests are routed on the last known state and history. Check the broker, --nats and the credentials");
    }
    if (undecodable.rose_lately(totals.undecodable, report.now)) {
      add(report.problems, "undecodable",
          with_detail(fmt::format("{} messages on the {} feed could not be decoded", totals.undecodable, broker.feed),
                      totals.last_error),
          "Check what else publishes on that subject, and the publishers' versions");
    }
    if (refused.rose_lately(totals.refused, report.now)) {
      add(report.problems, "workers_refused", with_detail("a worker is kept out", totals.last_error),
          "Raise --max-workers or --max-models");
    }
  }
}

void Diagnosis::examine_queue(Report& report) {
  const QueueTotals& totals = report.queue.totals;
  const bool overflows = left_queue_early_.rose_lately(totals.overdue + totals.pushed_out, report.now);
  for (const PoolReport& pool : report.pools) {
    if (pool.waiting.longest_wait < std::chrono::seconds(1)) continue;
    add(report.problems, "requests_waiting",
        fmt::format("requests for {} wait at the router, because {}{}", pool.name.model,
                    pool.is_overcommitted ? "its conversations have outgrown the caches"
                                          : "its workers are at --max-worker-requests",
                    overflows ? "; some have waited as long as they can" : ""),
        pool.is_overcommitted ? "Add workers, or give them a cache in host memory" : "Add workers, or raise the cap",
        !overflows);
  }
}

void Diagnosis::examine(Report& report) {
  std::map<SourceId, History> kept;
  for (SourceReport& source : report.sources) {
    const SourceId id = source.id();
    History& history = kept[id] = histories_[id];
    examine_link(source, history, report);
    examine_engine(source);
    examine_events(source, history, report.now);
    examine_hits(source, history, report.now);
  }
  histories_ = std::move(kept);
  examine_block_sizes(report);
  examine_peers(report);
  examine_roles(report);
  examine_brokers(report);
  examine_models(report);
  examine_traffic(report);
  examine_queue(report);
  keep_root_causes(report);
}

}  // namespace kvatlas
