#include "republisher.hpp"

#include <fmt/core.h>

#include "base/executor.hpp"
#include "base/stop_signal.hpp"
#include "transport/nats_connection.hpp"

namespace kvatlas::logs {
namespace {

using namespace std::chrono_literals;

/// Each takes a connection and a few threads.
constexpr std::size_t max_publishers = 2048;
/// A log is read faster than a broker takes it, and a publisher drops what does not fit its queue.
constexpr std::size_t max_unflushed_blocks = 1U << 18;
/// Two heartbeats: a service that is behind has asked by then.
constexpr auto quiet_time = 2200ms;

}  // namespace

Republisher::Republisher(NatsOptions nats) : nats_(std::move(nats)) {
  NatsConnection probe(nats_, "kvatlas replay");
  if (probe.flush(5s)) return;
  throw std::runtime_error(fmt::format("cannot reach {}: {}", without_secrets(nats_.url), probe.last_error()));
}

Republisher::~Republisher() {
  // Each publisher may wait two seconds for a broker that has gone, so those without a connection wait together.
  std::vector<Entry*> waiting;
  for (auto& [id, entry] : entries_) {
    if (!entry.publisher->stats().connected) waiting.push_back(&entry);
  }
  run_in_parallel("close", waiting.size(), waiting.size(), [&](std::size_t i) { waiting[i]->publisher.reset(); });
}

void Republisher::described(const CatalogSource& source) {
  SourceInfo info = source.info();
  // A service would otherwise send real requests to the recorded worker.
  info.url.clear();
  if (const auto found = entries_.find(source.id()); found != entries_.end()) {
    found->second.digest = source.counts().digest;
    return found->second.publisher->set_info(info);
  }
  if (entries_.size() == max_publishers) {
    throw std::runtime_error(fmt::format("--nats can republish {} sources at a time", max_publishers));
  }
  PublisherOptions options{nats_, source.key(), info, source.counts_copies()};
  options.say_goodbye = false;
  entries_.emplace(source.id(), Entry{std::make_unique<Publisher>(options), source.counts().digest});
}

void Republisher::applied(const CatalogSource& source, const EventBatch& events) {
  Entry& entry = entries_.at(source.id());
  events.play(*entry.publisher);
  entry.digest = source.counts().digest;
  unflushed_blocks_ += events.block_count() + events.event_count();
  if (unflushed_blocks_ >= max_unflushed_blocks) flush();
}

void Republisher::replaced(const CatalogSource& source) {
  // Each rotated file repeats the state that the one before it ended in. Copies and orphans are not in the digest.
  const SourceCounts counts = source.counts();
  if (entries_.at(source.id()).digest == counts.digest && counts.orphan_blocks == 0 && !source.counts_copies()) return;
  EventBatch events;
  events.cleared();
  source.dump(events);
  applied(source, events);
}

void Republisher::closed(const CatalogSource& source, bool) {
  entries_.at(source.id()).publisher->cleared();
  entries_.erase(source.id());
}

void Republisher::flush() {
  unflushed_blocks_ = 0;
  for (auto& [id, entry] : entries_) {
    if (stop_requested() || entry.publisher->flush(30s)) continue;
    throw std::runtime_error(fmt::format("the broker at {} has stopped answering", without_secrets(nats_.url)));
  }
}

void Republisher::finish() {
  flush();
  const auto snapshots_served = [this] {
    std::uint64_t count = 0;
    for (const auto& [id, entry] : entries_) count += entry.publisher->stats().snapshots_served;
    return count;
  };
  for (int round = 0; round < 30 && !entries_.empty(); ++round) {
    const std::uint64_t before = snapshots_served();
    if (wait_for_stop(quiet_time) || snapshots_served() == before) return;
  }
}

}  // namespace kvatlas::logs
