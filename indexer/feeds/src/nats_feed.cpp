#include "feeds/nats_feed.hpp"

#include <fmt/core.h>

#include "base/random.hpp"
#include "events/block_hashing.hpp"
#include "sync_lane.hpp"
#include "transport/nats_connection.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

// A paused broker keeps its sockets open. Only the echo of a message to ourselves shows that it works.
constexpr auto probe_interval = 250ms;
constexpr auto probe_overdue_after = 1500ms;

/// Sends requests to publishers. Reservations that outlive the feed may still hold it, so it can be closed.
class Outlet {
 public:
  explicit Outlet(std::string name_space) : name_space_(std::move(name_space)) {}

  void connect(NatsConnection* nats) {
    const std::lock_guard guard(mutex_);
    nats_ = nats;
  }

  void send(const std::string& reply_subject, wire::Epoch epoch, std::string request) {
    const std::lock_guard guard(mutex_);
    if (nats_ != nullptr) nats_->publish(wire::snapshot_subject(name_space_, epoch), std::move(request), reply_subject);
  }

 private:
  const std::string name_space_;
  std::mutex mutex_;
  NatsConnection* nats_ = nullptr;
};

class NatsFeed final : public Feed {
 public:
  NatsFeed(Catalog& catalog, const NatsOptions& nats, const SyncOptions& options, SyncObserver* observer)
      : outlet_(std::make_shared<Outlet>(nats.name_space)), nats_(nats, "indexer") {
    outlet_->connect(&nats_);
    while (lanes_.size() < options.threads) {
      const std::string inbox =
          fmt::format("kvatlas.{}.inbox.{:016x}", wire::subject_token(nats.name_space), random_word());
      SyncLane& lane = lanes_.emplace_back(catalog, options, std::bind_front(&Outlet::send, outlet_, inbox), observer,
                                           std::bind_front(&NatsFeed::broker_answers, this));
      nats_.subscribe(inbox, [this, &lane](const NatsMessage& message) {
        broker_heard_ = Clock::now();
        const bool is_echo = message.data.empty();
        if (!is_echo) lane.receive(message.subject, message.data);
      });
      probe_subject_ = inbox;
    }
    const auto receive = std::bind_front(&NatsFeed::receive_events, this);
    if (options.models.empty()) nats_.subscribe(wire::events_pattern(nats.name_space, ""), receive);
    for (const std::string& model : options.models)
      nats_.subscribe(wire::events_pattern(nats.name_space, model), receive);
    try {
      for (SyncLane& lane : lanes_) lane.start();
    } catch (const std::runtime_error&) {
      stop();
      throw;
    }
  }

  ~NatsFeed() override { stop(); }

  FeedKind kind() const override { return FeedKind::nats; }

  void remove(const SourceKey& key) override {
    for (SyncLane& lane : lanes_) lane.remove(key);
  }

  void readmit(const SourceKey& key) override {
    for (SyncLane& lane : lanes_) lane.readmit(key);
  }

  Status status() const override {
    Status status{.first_sync_done = true, .has_broker = true, .connected = true, .last_error = nats_.last_error()};
    for (const SyncLane& lane : lanes_) {
      const SyncLane::Status own = lane.status();
      status.first_sync_done &= own.first_sync_done;
      status.connected &= own.broker_answers;
      status.totals.undecodable += own.totals.undecodable;
      status.totals.refused += own.totals.refused;
      status.totals.late += own.totals.late;
      status.totals.recovering += own.totals.recovering;
      if (!own.totals.last_error.empty()) status.totals.last_error = own.totals.last_error;
    }
    if (!status.connected && status.last_error.empty() && nats_.connected()) {
      status.last_error = "the NATS server does not answer";
    }
    return status;
  }

 private:
  void stop() {
    for (SyncLane& lane : lanes_) lane.stop();
    outlet_->connect(nullptr);
  }

  void receive_events(const NatsMessage& message) {
    // Anything from a publisher shows that the broker works, too.
    broker_heard_ = Clock::now();
    // The subject ends with the rank, and the ranks of one worker must share a lane.
    const std::string_view worker = message.subject.substr(0, message.subject.rfind('.'));
    lanes_[hash_bytes(worker) % lanes_.size()].receive(message.subject, message.data);
  }

  bool broker_answers(Time now) {
    if (!nats_.connected()) return false;
    if (Time due = next_probe_; now >= due && next_probe_.compare_exchange_strong(due, now + probe_interval)) {
      nats_.publish(probe_subject_, {});
    }
    return now - probe_overdue_after <= broker_heard_.load();
  }

  const std::shared_ptr<Outlet> outlet_;
  std::string probe_subject_;
  std::atomic<Time> broker_heard_{Time::min()};
  std::atomic<Time> next_probe_{};
  std::deque<SyncLane> lanes_;
  NatsConnection nats_;  // after all that its handlers use
};

}  // namespace

std::unique_ptr<Feed> open_nats_feed(Catalog& catalog, const NatsOptions& nats, const SyncOptions& options,
                                     SyncObserver* observer) {
  return std::make_unique<NatsFeed>(catalog, nats, options, observer);
}

}  // namespace kvatlas
