#include "service/workers/registry.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/log.hpp"
#include "replicas/peers.hpp"

namespace kvatlas {
namespace {

/// Pods reuse names, so the next worker with a removed one's key must not start out drained.
void end_drains(Fleet& fleet, const std::function<bool(const SourceKey&)>& removed) {
  for (const auto& [key, mark] : fleet.marks()) {
    if (mark.drained && removed(key)) fleet.mark(key, {false, mark.stamp + 1});
  }
}

}  // namespace

bool Registry::serves(const std::string& model) const {
  return models_.empty() || std::ranges::count(models_, model) > 0;
}

void Registry::add(const WorkerSpec& spec, Origin origin) {
  validate(spec);
  if (!serves(spec.key.model)) {
    throw RequestError(409, fmt::format("this replica does not serve model \"{}\" (--models)", spec.key.model));
  }
  const std::lock_guard lock(mutex_);
  if (origin == Origin::api) check_block_size(spec);
  add_locked(spec, origin);
}

void Registry::check_block_size(const WorkerSpec& spec) const {
  if (spec.engine.block_size == 0) return;
  const SourceKey& key = spec.key;
  for (auto next = entries_.lower_bound({key.model, key.routing_group}); next != entries_.end(); ++next) {
    const WorkerSpec& other = next->second.spec;
    if (other.key.model != key.model || other.key.routing_group != key.routing_group) return;
    if (other.key.worker == key.worker || other.engine.block_size == 0) continue;
    if (other.engine.block_size == spec.engine.block_size) return;
    throw RequestError(
        409,
        fmt::format("block_size is {}, but {} is registered with {}; if they do differ, leave block_size out and it is "
                    "learnt from the events",
                    spec.engine.block_size, describe(other.key), other.engine.block_size));
  }
}

void Registry::add_locked(const WorkerSpec& spec, Origin origin) {
  const auto found = entries_.find(spec.key);
  const WorkerSpec* before = found == entries_.end() ? nullptr : &found->second.spec;
  if (before != nullptr && *before == spec) {
    found->second.origin = origin;
    return;
  }
  if (spec.events.endpoint.empty()) {
    if (before != nullptr && !before->events.endpoint.empty()) parts_.zmq.remove(spec.key);
    open_without_events(spec);
    for (Feed* feed : parts_.feeds) feed->readmit(spec.key);
  } else {
    const bool afresh = before == nullptr || before->events != spec.events || before->engine != spec.engine;
    const bool ask_peers = afresh && !parts_.peers.urls().empty();
    try {
      parts_.zmq.add({spec.key, spec.events, spec.engine, spec.url}, ask_peers);
    } catch (const std::runtime_error& error) {
      throw RequestError(409, error.what());
    }
    if (ask_peers) parts_.peers.start_from_sibling(spec.key);
  }
  parts_.fleet.list(
      spec.key,
      {spec.integer_id, spec.engine.kind, spec.url,
       spec.adapters ? std::make_shared<const NameSet>(spec.adapters->begin(), spec.adapters->end()) : nullptr,
       spec.role, static_cast<std::uint16_t>(spec.bootstrap_port), spec.readiness});
  if (before != nullptr && before->readiness != spec.readiness) {
    constexpr std::array states{"ready", "not ready", "terminating"};
    log::info("the pod of {} is {}", describe(spec.key), states.at(static_cast<std::size_t>(spec.readiness)));
  } else {
    log::info("registered {}", describe(spec.key));
  }
  entries_.insert_or_assign(spec.key, Entry{spec, origin});
}

void Registry::open_without_events(const WorkerSpec& spec) {
  auto source = parts_.catalog.find(spec.key);
  if (!source) source = parts_.catalog.open(spec.key, FeedKind::none);
  if (source->feed() == FeedKind::none) source->set_info({.block_size = spec.engine.block_size, .url = spec.url});
}

void Registry::forget(const WorkerSpec& spec) {
  if (!spec.events.endpoint.empty()) parts_.zmq.remove(spec.key);
  const auto source = parts_.catalog.find(spec.key);
  if (source && source->feed() == FeedKind::none) parts_.catalog.close(*source);
  parts_.fleet.unlist(spec.key);
  log::info("unregistered {}", describe(spec.key));
}

Feed* Registry::feed_of(const CatalogSource& source) const {
  const auto found = std::ranges::find(parts_.feeds, source.feed(), &Feed::kind);
  return found == parts_.feeds.end() ? nullptr : *found;
}

bool Registry::remove(const WorkerFilter& filter) {
  const std::lock_guard lock(mutex_);
  bool found = false;
  for (const auto& source : parts_.catalog.sources()) {
    if (!filter.matches(source->key())) continue;
    if (Feed* feed = feed_of(*source)) feed->remove(source->key());
    found = true;
  }
  const auto forgotten = std::erase_if(entries_, [&](const auto& entry) {
    if (!filter.matches(entry.first)) return false;
    forget(entry.second.spec);
    return true;
  });
  end_drains(parts_.fleet, [&](const SourceKey& key) { return filter.matches(key); });
  return found || forgotten > 0;
}

std::vector<std::string> Registry::replace_all(Origin origin, const std::vector<WorkerSpec>& specs) {
  std::set<std::pair<SourceKey, std::string>> wanted;
  for (const WorkerSpec& spec : specs) wanted.emplace(spec.key, spec.pod_uid);
  const std::lock_guard lock(mutex_);
  std::set<SourceKey> removed;
  std::erase_if(entries_, [&](const auto& entry) {
    if (entry.second.origin != origin || wanted.contains({entry.first, entry.second.spec.pod_uid})) return false;
    forget(entry.second.spec);
    removed.insert(entry.first);
    return true;
  });
  end_drains(parts_.fleet, [&](const SourceKey& key) { return removed.contains(key); });
  std::vector<std::string> errors;
  for (const WorkerSpec& spec : specs) {
    try {
      validate(spec);
      if (serves(spec.key.model)) add_locked(spec, origin);
    } catch (const std::exception& error) {
      errors.push_back(fmt::format("{}: {}", describe(spec.key), error.what()));
    }
  }
  return errors;
}

void Registry::tidy() {
  const std::lock_guard lock(mutex_);
  for (const auto& [key, entry] : entries_) {
    if (!entry.spec.events.endpoint.empty() || parts_.catalog.find(key)) continue;
    try {
      open_without_events(entry.spec);
    } catch (const CatalogFull& error) {
      log::debug("{} waits for room: {}", describe(key), error.what());
    }
  }

  drop_superseded();
}

void Registry::drop_superseded() {
  // Two heartbeats: a live publisher is never that far behind another on the same broker.
  constexpr Duration lead = std::chrono::seconds(2);
  const auto view = parts_.fleet.view();
  std::map<std::pair<std::string_view, std::uint32_t>, std::vector<const FleetSource*>> places;
  for (const FleetSource* source : view->sources) {
    if (source->cache->feed() == FeedKind::nats && !source->url.empty())
      places[{source->url, source->key().dp_rank}].push_back(source);
  }
  const auto last_heard = [](const FleetSource* source) { return source->cache->status().last_heard; };
  for (const auto& [place, sources] : places) {
    if (sources.size() < 2) continue;
    const Time latest = last_heard(std::ranges::max(sources, {}, last_heard)).value_or(Time{});
    for (const FleetSource* source : sources) {
      const Time quiet_since = last_heard(source).value_or(latest);
      if (latest - quiet_since < lead) continue;
      // One server may have several models, so a worker of another model replaces only one that it no longer lists.
      const auto replaces = [&](const FleetSource* other) {
        return other->id() > source->id() && last_heard(other) >= quiet_since + lead &&
               (other->key().model == source->key().model || source->serves_other_model());
      };
      if (std::ranges::none_of(sources, replaces)) continue;
      log::info("dropping {}: it has gone quiet, and a newer worker has its address", describe(source->key()));
      Feed& feed = *feed_of(*source->cache);
      feed.remove(source->key());
      // If it was only paused, its next heartbeat brings it back.
      feed.readmit(source->key());
    }
  }
}

}  // namespace kvatlas
