#include "drains.hpp"

#include <fmt/core.h>

#include "base/decode_error.hpp"
#include "base/json.hpp"
#include "base/log.hpp"
#include "routing/select/selector.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

constexpr Duration tidy_every = 100ms;
constexpr Duration fetch_every = 2s;
constexpr Duration keep_absent_for = 5min;

bool ends_with_engine(const FleetSource& source) {
  // A source without events is closed when a publisher takes over its key, which says nothing of the engine.
  if (source.cache->feed() == FeedKind::none) return false;
  return source.cache->info().in_engine || source.unhealthy();
}

}  // namespace

Drains::Drains(Fleet& fleet, Selector& selector, Peers& peers, std::string replica, bool has_broker)
    : fleet_(fleet), selector_(selector), peers_(peers), replica_(std::move(replica)), has_broker_(has_broker) {
  fetch_marks();
  fetcher_.emplace("kvatlas-marks", fetch_every, [this] { fetch_marks(); });
  tidier_.emplace("kvatlas-drains", tidy_every, [this] {
    handover_.advance(Clock::now());
    const std::lock_guard lock(mutex_);
    tidy();
  });
}

std::optional<Drains::Outcome> Drains::order(const WorkerFilter& filter, bool drained,
                                             std::optional<std::uint64_t> stamp) {
  const std::lock_guard lock(mutex_);
  std::map<SourceKey, DrainMark> marks = fleet_.marks();
  // A worker that is away can be undrained, but not drained.
  std::erase_if(marks,
                [&](const auto& entry) { return drained || !entry.second.drained || !filter.matches(entry.first); });
  Outcome outcome{.stamp = stamp.value_or(static_cast<std::uint64_t>(unix_time() / 1us))};
  std::set<SourceId> ids;
  const auto view = fleet_.view();
  for (const FleetSource* source : view->sources) {
    if (!filter.matches(source->key())) continue;
    marks[source->key()] = source->drain;
    ids.insert(source->id());
  }
  if (marks.empty()) return std::nullopt;

  for (const auto& [key, mark] : marks) {
    // It must beat a contrary order even if that came from a replica whose clock is ahead.
    outcome.stamp = std::max(outcome.stamp, mark.stamp + (mark.drained == drained ? 0 : 1));
    if (mark.drained != drained) log::info("{} {}", drained ? "draining" : "no longer draining", describe(key));
  }
  for (const auto& [key, mark] : marks) fleet_.mark(key, {drained, outcome.stamp});
  // The worker may be stopped as soon as the order is answered, so its source has to be sighted now.
  tidy();
  for (const SourceId id : ids) outcome.active_requests += selector_.load(id).requests;
  // This comes second, so that a request which has just ended is counted as one or as the other.
  handover_.advance(Clock::now());
  for (const SourceId id : ids) outcome.moving_conversations += handover_.moving(id);
  for (const SourceLoad& own : selector_.own_loads()) {
    if (ids.contains(own.source)) outcome.own_requests += own.load.requests;
  }
  return outcome;
}

void Drains::pass_on(std::string_view path, std::string_view body, Outcome& outcome) const {
  const std::string target = fmt::format("{}?local=1&stamp={}", path, outcome.stamp);
  // The list of peers may name this replica, or name another one twice.
  std::set<std::string> counted{replica_};
  std::uint64_t requests = outcome.own_requests;
  for (const auto& [url, reply] : peers_.ask_all({.method = "POST", .target = target, .body = body})) {
    if (reply.status != 200 && reply.status != 404)
      log::warn("peer {} did not take the order: {:.200}", url, reply.status == 0 ? reply.failure : reply.body);
    // A peer that is not running, or does not know the worker, has no requests there.
    if (reply.status == 404 || (reply.status == 0 && reply.mishap != http::Mishap::timed_out)) continue;
    try {
      const Json answer = Json::parse(reply.body);
      if (!answer.contains("replica")) {
        // An older release gives only the sum of what it knows, which the broker has told this replica too.
        const auto known = answer.at("active_requests").get<std::uint64_t>();
        if (!has_broker_) requests += known;
      } else if (counted.insert(answer.at("replica").get<std::string>()).second) {
        requests += answer.at("own_requests").get<std::uint64_t>();
        outcome.moving_conversations += answer.value("moving_conversations", std::uint64_t{0});
      }
    } catch (const Json::exception&) {
      outcome.uncounted_peers.push_back(url);
    }
  }
  outcome.active_requests = std::max(outcome.active_requests, requests);
}

std::string Drains::report() const {
  ReplicaReport report{replica_};
  const auto view = fleet_.view();
  for (const FleetSource* source : view->sources) {
    if (source->drain.stamp != 0) report.entries.push_back({source->key(), {}, source->drain});
  }
  return encode(report);
}

void Drains::fetch_marks() {
  for (const auto& [url, reply] : peers_.ask_all({.target = "/drains"})) {
    // An older release has no such route.
    if (reply.status != 200) continue;
    try {
      for (const auto& entry : decode_replica_report(reply.body).entries) fleet_.mark(entry.key, entry.drain);
    } catch (const DecodeError& error) {
      log::debug("cannot read the drain marks of peer {}: {}", url, error.what());
    }
  }
}

void Drains::tidy() {
  const std::map<SourceKey, DrainMark> marks = fleet_.marks();
  if (marks.empty()) return;
  const Time now = Clock::now();
  const auto view = fleet_.view();
  for (const auto& [key, mark] : marks) {
    const FleetSource* source = view->find(key);
    Sighting& last = sightings_[key];
    if (last.stamp != mark.stamp) last = {mark.stamp, now};
    if (mark.drained && last.source) {
      const bool closed = last.source->closed();
      const bool announced = last.source->feed() == FeedKind::nats;
      const bool moved = source != nullptr && !source->url.empty() && !last.url.empty() && source->url != last.url;
      // A stopped relay's source is closed as soon as its engine fails a check, which may be between two sightings.
      const bool failed_since = announced && last.server && last.server->unanswered_for(now) > Duration();
      if (closed ? last.ends_with_engine || failed_since || moved : announced && moved) {
        log::info("no longer draining {}, because its engine has gone", describe(key));
        fleet_.mark(key, {false, mark.stamp + 1});
        continue;
      }
    }
    if (source != nullptr) {
      if (!source->cache->closed())
        last = {mark.stamp, now, source->cache, source->server, source->url, ends_with_engine(*source)};
    } else if (now - last.when >= keep_absent_for) {
      fleet_.unmark(key);
      sightings_.erase(key);
    }
  }
}

}  // namespace kvatlas
