#include "departures.hpp"

#include <algorithm>

namespace kvatlas {
namespace {

/// Two heartbeats. A publisher that was heard more lately than this was alive when it was dropped.
constexpr Duration missed_heartbeats = std::chrono::seconds(2);

/// A ZMQ worker is listed under the rank that it was registered with, until its first batch names another.
bool changed_its_rank(const FleetSource& gone, const Report& report) {
  const SourceKey& key = gone.key();
  const FleetPool* pool = report.view->pool(key.model, key.routing_group);
  if (pool == nullptr || gone.cache->feed() != FeedKind::zmq || gone.cache->counts().stored_blocks > 0) return false;
  return std::ranges::any_of(pool->sources, [&](const FleetSource& other) {
    return other.key().worker == key.worker && other.id() > gone.id();
  });
}

}  // namespace

Departure Departures::depart(const FleetSource& source, Time now) const {
  const FeedStatus status = source.cache->status();
  const Duration quiet = now - status.last_heard.value_or(status.last_event.value_or(now));
  const FeedKind feed = source.cache->feed();
  const bool went_silent = (feed == FeedKind::nats && quiet >= missed_heartbeats) ||
                           (feed == FeedKind::zmq && !status.connected && quiet >= forget_after_) ||
                           (feed == FeedKind::dynamo && quiet >= dynamo_forget_after_);
  Departure departure{source.id(), source.key(), source.integer_id, source.url, Departure::unregistered, now};
  if (went_silent) departure.how = Departure::went_silent;
  if (goodbyes_.contains(source.id())) departure.how = Departure::goodbye;
  departure.last_heard = status.last_heard;
  return departure;
}

void Departures::fill(Report& report) {
  const std::lock_guard lock(mutex_);
  const auto present = [&](const SourceKey& key) {
    return std::ranges::binary_search(report.view->sources, key, {}, &FleetSource::key);
  };
  if (view_ && view_ != report.view) {
    std::vector<Departure> left;
    for (const FleetSource* source : view_->sources) {
      if (!present(source->key()) && !changed_its_rank(*source, report)) left.push_back(depart(*source, report.now));
    }
    std::erase_if(listed_, [&](const Departure& departure) { return present(departure.key); });
    listed_.insert(listed_.begin(), left.begin(), left.end());
    listed_.resize(std::min(listed_.size(), max_listed));
  }
  view_ = report.view;
  if (!goodbyes_.empty()) {
    std::set<SourceId> kept;
    for (const FleetSource* source : view_->sources) kept.insert(goodbyes_.extract(source->id()));
    goodbyes_ = std::move(kept);
  }
  while (!listed_.empty() && report.now - listed_.back().time >= listed_for) listed_.pop_back();
  report.departures = listed_;
}

void Departures::closed(const CatalogSource& source, bool said_goodbye) {
  if (!said_goodbye) return;
  const std::lock_guard lock(mutex_);
  goodbyes_.insert(source.id());
  // The source was closed just before this call, and a report may have been made in between.
  const auto listed = std::ranges::find(listed_, source.id(), &Departure::id);
  if (listed != listed_.end()) listed->how = Departure::goodbye;
}

}  // namespace kvatlas
