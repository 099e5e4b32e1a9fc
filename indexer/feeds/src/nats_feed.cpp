#include "feeds/nats_feed.hpp"

#include <condition_variable>

#include "base/executor.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "events/announcer.hpp"
#include "fair_inbox.hpp"
#include "indexer/sync.hpp"
#include "transport/nats_connection.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_waiting_bytes_for_a_source = 32 << 20;
constexpr std::size_t max_waiting_bytes = 256 << 20;
constexpr auto tick_interval = 20ms;
// A paused broker keeps its sockets open. Only the echo of a message to ourselves shows that it works.
constexpr auto probe_interval = 250ms;
constexpr auto probe_overdue_after = 1500ms;
// Long enough for a heartbeat from every publisher.
constexpr auto roll_call = Announcer::heartbeat_interval + 250ms;

/// Sends requests to publishers. Reservations that outlive the feed may still hold it, so it can be closed.
class Outlet {
 public:
  Outlet(std::string name_space, std::string inbox_subject)
      : name_space_(std::move(name_space)), inbox_subject_(std::move(inbox_subject)) {}

  void connect(NatsConnection* nats) {
    const std::lock_guard guard(mutex_);
    nats_ = nats;
  }

  void send(wire::Epoch epoch, std::string request) {
    const std::lock_guard guard(mutex_);
    if (nats_ != nullptr)
      nats_->publish(wire::snapshot_subject(name_space_, epoch), std::move(request), inbox_subject_);
  }

 private:
  const std::string name_space_;
  const std::string inbox_subject_;
  std::mutex mutex_;
  NatsConnection* nats_ = nullptr;
};

class NatsFeed final : public Feed {
 public:
  NatsFeed(Catalog& catalog, const NatsOptions& nats, const SyncOptions& options, SyncObserver* observer)
      : inbox_subject_(fmt::format("kvatlas.{}.inbox.{:016x}", wire::subject_token(nats.name_space), random_word())),
        outlet_(std::make_shared<Outlet>(nats.name_space, inbox_subject_)),
        sync_(catalog, options, random_word(), std::bind_front(&Outlet::send, outlet_), observer),
        nats_(nats, "indexer") {
    outlet_->connect(&nats_);
    const auto receive = [this](const NatsMessage& message) { this->receive(message); };
    if (options.models.empty()) nats_.subscribe(wire::events_pattern(nats.name_space, ""), receive);
    for (const std::string& model : options.models)
      nats_.subscribe(wire::events_pattern(nats.name_space, model), receive);
    nats_.subscribe(inbox_subject_, receive);
    thread_.post_or_throw([this] { run(); });
  }

  ~NatsFeed() override {
    {
      const std::lock_guard guard(mutex_);
      stopping_ = true;
    }
    arrived_.notify_one();
    thread_.close();
    outlet_->connect(nullptr);
  }

  FeedKind kind() const override { return FeedKind::nats; }

  void remove(const SourceKey& key) override {
    const std::lock_guard guard(sync_mutex_);
    sync_.remove(key);
  }

  void readmit(const SourceKey& key) override {
    const std::lock_guard guard(sync_mutex_);
    sync_.readmit(key);
  }

  Status status() const override {
    const std::lock_guard guard(mutex_);
    return status_;
  }

 private:
  void receive(const NatsMessage& message) {
    {
      const std::lock_guard guard(mutex_);
      const bool is_echo = message.data.empty() && message.subject == inbox_subject_;
      // Anything from a publisher shows that the broker works, too.
      broker_heard_ = Clock::now();
      if (is_echo) return;
      inbox_.push(message.subject, message.data);  // what is dropped shows as a gap
    }
    arrived_.notify_one();
  }

  void run() {
    Time next_tick = Clock::now();
    std::unique_lock lock(mutex_);
    // On stopping, what has arrived is still applied, so that a recorder loses nothing.
    for (Time give_up = Time::max(); !stopping_ || (!inbox_.empty() && Clock::now() < give_up);) {
      if (stopping_) give_up = std::min(give_up, Clock::now() + 1s);
      arrived_.wait_until(lock, next_tick, [this] { return stopping_ || !inbox_.empty(); });
      const std::optional<std::string> message = inbox_.pop();
      const std::optional<Time> broker_heard = broker_heard_;
      lock.unlock();
      const Time now = Clock::now();
      try {
        const std::lock_guard guard(sync_mutex_);
        if (now >= next_tick || (message && !status_.connected)) {
          next_tick = now + tick_interval;
          tick(now, broker_heard);
        }
        if (message) sync_.receive(*message, now);
      } catch (const std::exception& error) {
        log::error("a publisher's message could not be applied: {}", error.what());
      }
      lock.lock();
    }
  }

  void tick(Time now, std::optional<Time> broker_heard) {
    Status status{.has_broker = true, .connected = nats_.connected(), .last_error = nats_.last_error()};
    if (status.connected && now >= next_probe_) {
      next_probe_ = now + probe_interval;
      nats_.publish(inbox_subject_, {});
    }
    if (status.connected && (!broker_heard || now - *broker_heard > probe_overdue_after)) {
      status.connected = false;
      if (status.last_error.empty()) status.last_error = "the NATS server does not answer";
    }
    sync_.tick(now, status.connected);
    status.totals = sync_.totals();
    if (!status.connected) roll_call_ends_ = now + roll_call;
    const std::lock_guard guard(mutex_);
    status.first_sync_done = status_.first_sync_done || (now >= roll_call_ends_ && status.totals.recovering == 0);
    status_ = std::move(status);
  }

  const std::string inbox_subject_;
  const std::shared_ptr<Outlet> outlet_;

  mutable std::mutex mutex_;
  std::condition_variable arrived_;
  FairInbox inbox_{max_waiting_bytes_for_a_source, max_waiting_bytes};
  std::optional<Time> broker_heard_;
  Status status_{.has_broker = true};  // only this class's thread writes it
  bool stopping_ = false;

  std::mutex sync_mutex_;  // taken before mutex_
  Sync sync_;
  Time next_probe_;
  Time roll_call_ends_ = Clock::now() + roll_call;

  NatsConnection nats_;  // after all that its handlers use
  Executor thread_{"kvatlas-sync", 1, 1};
};

}  // namespace

std::unique_ptr<Feed> open_nats_feed(Catalog& catalog, const NatsOptions& nats, const SyncOptions& options,
                                     SyncObserver* observer) {
  return std::make_unique<NatsFeed>(catalog, nats, options, observer);
}

}  // namespace kvatlas
