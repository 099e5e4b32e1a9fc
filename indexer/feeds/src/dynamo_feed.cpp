#include "feeds/dynamo_feed.hpp"

#include <set>
#include <utility>

#include "base/decode_error.hpp"
#include "base/periodic_task.hpp"
#include "events/block_hashing.hpp"
#include "events/dynamo/dynamo_stream.hpp"
#include "stream_status.hpp"
#include "transport/nats_connection.hpp"

namespace kvatlas {
namespace {

constexpr auto watch_interval = std::chrono::milliseconds(100);

const DynamoOptions& checked(const DynamoOptions& options) {
  validate(SourceKey{options.model, options.routing_group, "any"});
  check_block_size(options.block_size);
  return options;
}

class DynamoFeed final : public Feed {
 public:
  DynamoFeed(Catalog& catalog, const NatsOptions& nats, const DynamoOptions& options)
      : catalog_(catalog), options_(checked(options)), connection_(nats, "kvatlas Dynamo feed") {
    connection_.subscribe(options.subject, [this](const NatsMessage& message) { receive(message.data); });
    watch_.emplace("kvatlas-dynamo", watch_interval, [this] { watch(); });
  }

  FeedKind kind() const override { return FeedKind::dynamo; }

  void remove(const SourceKey& key) override {
    const std::lock_guard lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return;
    catalog_.close(*found->second.source);
    entries_.erase(found);
    if (removed_.size() == catalog_.limits().max_sources) removed_.erase(removed_.begin());
    removed_.insert(key);
  }

  void readmit(const SourceKey& key) override {
    const std::lock_guard lock(mutex_);
    removed_.erase(key);
  }

  Status status() const override {
    const std::lock_guard lock(mutex_);
    return {.first_sync_done = subscribed_,
            .has_broker = true,
            .connected = connection_.connected(),
            .last_error = connection_.last_error(),
            .totals = totals_};
  }

 private:
  struct Entry {
    std::shared_ptr<CatalogSource> source;
    DynamoStream stream;
    Time last_event;
    /// The broker has been away since its last event, so a later one may have been missed.
    bool unchecked = false;
  };

  void receive(std::string_view bytes) {
    const std::lock_guard lock(mutex_);
    try {
      decoder_.read_message(bytes, [this](const RouterEvent& event) { take(event); });
    } catch (const DecodeError& error) {
      ++totals_.undecodable;
      totals_.last_error = error.what();
    }
    flush();
  }

  void take(const RouterEvent& event) {
    if (current_ == nullptr || current_->source->key().worker != event.worker ||
        current_->source->key().dp_rank != event.dp_rank) {
      flush();
      current_ = entry_for(event);
    }
    if (current_ != nullptr) current_->stream.apply(event, events_);
  }

  Entry* entry_for(const RouterEvent& event) {
    const SourceKey key{options_.model, options_.routing_group, event.worker, event.dp_rank};
    if (const auto found = entries_.find(key); found != entries_.end()) return &found->second;
    if (event.first) removed_.erase(key);
    if (removed_.contains(key)) {
      ++totals_.late;
      return nullptr;
    }
    try {
      const auto other = catalog_.find(key);
      if (other && other->feed() != FeedKind::none)
        throw std::invalid_argument("another feed has the worker " + key.worker);
      const auto source = catalog_.open(key, FeedKind::dynamo);
      source->set_info({.block_size = options_.block_size, .in_engine = false});
      return &(entries_[key] = {source});
    } catch (const std::exception& error) {
      ++totals_.refused;
      totals_.last_error = error.what();
      return nullptr;
    }
  }

  void flush() {
    if (current_ == nullptr) return;
    current_->source->apply(events_);
    current_->last_event = Clock::now();
    current_->unchecked = false;
    report(*current_, true);
    events_.reset();
    current_ = nullptr;
  }

  static void report(const Entry& entry, bool connected) {
    entry.source->update_status([&](FeedStatus& status) {
      copy_totals(entry.stream.totals(), entry.stream.skipped(), status);
      status.state = entry.stream.complete() && !entry.unchecked ? SyncState::exact : SyncState::partial;
      status.connected = connected;
      status.last_heard = status.last_event = entry.last_event;
    });
  }

  /// Closes the sources that have been quiet for too long, and marks all as partial after a break in the connection.
  void watch() {
    if (!subscribed_) subscribed_ = connection_.flush(watch_interval);
    const bool connected = connection_.connected();
    const std::uint64_t before = std::exchange(connections_, connection_.stats().connections);
    const bool interrupted = !connected || (before != 0 && before != connections_);
    const Time now = Clock::now();
    if (interrupted) last_outage_ = now;
    const std::lock_guard lock(mutex_);
    for (auto at = entries_.begin(); at != entries_.end();) {
      Entry& entry = at->second;
      const bool quiet = now - std::max(entry.last_event, last_outage_) > options_.forget_after;
      if (quiet && !options_.engine_lives(*entry.source)) catalog_.close(*entry.source);
      entry.unchecked = entry.unchecked || interrupted;
      if (entry.unchecked) report(entry, connected);
      at = entry.source->closed() ? entries_.erase(at) : std::next(at);
    }
  }

  Catalog& catalog_;
  const DynamoOptions options_;
  std::atomic<bool> subscribed_{false};
  // Only watch() uses these two.
  std::uint64_t connections_ = 0;
  Time last_outage_;

  mutable std::mutex mutex_;
  RouterEventDecoder decoder_;
  std::map<SourceKey, Entry> entries_;
  std::set<SourceKey> removed_;
  /// Whose events `events_` holds, during receive().
  Entry* current_ = nullptr;
  EventBatch events_;
  SyncTotals totals_;

  // These two call the rest, so they are destroyed first.
  NatsConnection connection_;
  std::optional<PeriodicTask> watch_;
};

}  // namespace

std::unique_ptr<Feed> open_dynamo_feed(Catalog& catalog, const NatsOptions& nats, const DynamoOptions& options) {
  return std::make_unique<DynamoFeed>(catalog, nats, options);
}

}  // namespace kvatlas
