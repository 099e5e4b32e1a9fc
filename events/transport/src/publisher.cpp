#include <kvatlas/transport/publisher.hpp>

#include <unistd.h>

#include <charconv>
#include <condition_variable>

#include "base/environment.hpp"
#include "base/executor.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "events/announcer.hpp"
#include "transport/nats_connection.hpp"
#include "transport/publisher_access.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

// After a batch the thread waits this long for more, without needing to be woken. Waking it costs the engine a
// system call, so a busy engine pays for none.
constexpr auto linger = 400us;
constexpr auto connection_check_interval = 100ms;
constexpr auto goodbye_wait = 2s;
// No event may miss the mirror. If the thread falls this far behind, the caller does its work for once.
constexpr std::size_t max_backlog_bytes = 64 << 20;
// A queue this long takes much more room at once, since doubling would make the engine copy it again and again.
constexpr std::size_t flood_bytes = 256 << 10;

const PublisherOptions& checked(const PublisherOptions& options) {
  validate(options.source);
  validate(options.info);
  return options;
}

std::string default_worker_id() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("{}-{}", host.data(), getpid());
}

}  // namespace

PublisherOptions PublisherOptions::from_environment() {
  PublisherOptions options{.nats = NatsOptions::from_environment()};
  options.source.model = environment_or("KVATLAS_MODEL");
  options.source.worker = environment_or("KVATLAS_WORKER", default_worker_id());
  options.source.routing_group = environment_or("KVATLAS_ROUTING_GROUP", options.source.routing_group);
  options.info.url = environment_or("KVATLAS_URL");
  const std::string rank = environment_or("KVATLAS_DP_RANK", "0");
  const auto [end, error] = std::from_chars(rank.data(), rank.data() + rank.size(), options.source.dp_rank);
  if (error != std::errc() || end != rank.data() + rank.size()) {
    throw std::invalid_argument(fmt::format("KVATLAS_DP_RANK is '{}', which is not a rank such as 0", rank));
  }
  return options;
}

class Publisher::Impl {
 public:
  explicit Impl(const PublisherOptions& options)
      : say_goodbye_(options.say_goodbye),
        epoch_(wire::Epoch{random_word()}),
        subject_(wire::events_subject(options.nats.name_space, options.source)),
        info_(options.info),
        announcer_(options.source, options.info, epoch_, options.count_copies,
                   [this](std::string message) { nats_.publish(subject_, std::move(message)); }),
        nats_(options.nats, "publisher " + options.source.worker, options.max_queue_bytes) {
    announcer_.tick(Clock::now());
    nats_.subscribe(wire::snapshot_subject(options.nats.name_space, epoch_),
                    [this](const NatsMessage& request) { answer(request); });
    thread_.post_or_throw([this] { run(); });
  }

  ~Impl() {
    {
      const std::lock_guard guard(queue_mutex_);
      stopping_ = true;
    }
    wake_.notify_one();
    thread_.close();
    caught_up([&] { say_goodbye_ ? announcer_.goodbye() : announcer_.heartbeat(); });
    if (nats_.connected() || nats_.last_error().empty()) nats_.flush(goodbye_wait);
  }

 private:
  friend class Publisher;
  friend struct PublisherAccess;

  template <typename Add>
  void enqueue(Add add) {
    std::unique_lock lock(queue_mutex_);
    add(queue_);
    const std::size_t bytes = queue_.size_bytes();
    if (bytes > flood_bytes) queue_.reserve(max_backlog_bytes / 4);
    const bool behind = bytes > max_backlog_bytes;
    const bool must_wake = std::exchange(asleep_, false);
    lock.unlock();
    if (must_wake) wake_.notify_one();
    if (behind) caught_up([] {});
  }

  /// Brings the announcer up to date, and runs `use` while it stays so.
  template <typename Use>
  void caught_up(Use use) {
    const std::lock_guard guard(announcer_mutex_);
    {
      const std::lock_guard queue_guard(queue_mutex_);
      std::swap(queue_, taken_);
      announcer_.set_load(info_.running_requests, info_.waiting_requests);
      announcer_.set_rates(info_.rates);
    }
    announcer_.set_max_message_bytes(nats_.max_payload());
    announcer_.apply(taken_);
    taken_.reset();
    // A heartbeat tells indexers of whatever was dropped while the broker was away.
    const NatsConnection::Stats stats = nats_.stats();
    if (std::exchange(connections_, stats.connections) != stats.connections &&
        (stats.dropped > 0 || connections_ > 1)) {
      announcer_.heartbeat();
    }
    use();
  }

  void run() {
    std::unique_lock lock(queue_mutex_);
    while (!stopping_) {
      const bool busy = !queue_.empty();
      lock.unlock();
      Time next = Clock::now() + connection_check_interval;
      try {
        caught_up([&] { next = std::min(next, announcer_.tick(Clock::now())); });
      } catch (const std::exception& error) {
        log::error("the publisher failed to announce events: {}", error.what());
      }
      lock.lock();
      if (busy || !queue_.empty()) {
        wake_.wait_for(lock, linger, [this] { return stopping_; });
      } else {
        asleep_ = true;
        wake_.wait_until(lock, next, [this] { return stopping_ || !asleep_; });
        asleep_ = false;
      }
    }
  }

  void take_order(wire::NumberedOrder numbered, const std::string& router) {
    const std::lock_guard guard(orders_mutex_);
    if (!order_taker_) return;
    const std::uint64_t id = numbered.id;
    order_taker_(std::move(numbered.order), [this, id, router](const FetchResult& result) {
      nats_.publish(router, wire::encode(wire::FetchReply{id, result}));
    });
    // Only now would a request find the fetch and wait for it.
    nats_.publish(router, wire::encode(wire::FetchReply{id}));
  }

  void answer(const NatsMessage& request) {
    if (auto order = wire::decode_order(request.data)) return take_order(std::move(*order), std::string(request.reply));
    const std::lock_guard guard(announcer_mutex_);
    announcer_.set_max_message_bytes(nats_.max_payload());
    if (auto reply = announcer_.answer(request.data, Clock::now())) {
      nats_.publish(std::string(request.reply), std::move(*reply));
    }
  }

  const bool say_goodbye_;
  const wire::Epoch epoch_;
  const std::string subject_;

  // All that the engine's calls touch. Nothing slow happens under this lock.
  std::mutex queue_mutex_;
  std::condition_variable wake_;
  EventBatch queue_;
  SourceInfo info_;
  bool asleep_ = false;
  bool stopping_ = false;

  alignas(64) std::mutex announcer_mutex_;  // taken before queue_mutex_
  EventBatch taken_;
  Announcer announcer_;
  std::uint64_t connections_ = 0;

  std::mutex orders_mutex_;  // taken before the block manager's lock, and so before the other two
  PublisherAccess::OrderTaker order_taker_;

  NatsConnection nats_;  // after all that its handler uses
  Executor thread_{"kvatlas-publish", 1, 1};
};

Publisher::Publisher(const PublisherOptions& options) : impl_(std::make_unique<Impl>(checked(options))) {}

Publisher::~Publisher() = default;

void Publisher::stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  impl_->enqueue([&](EventBatch& queue) { queue.stored(tier, parent, blocks); });
}

void Publisher::stored_by_name(Tier tier, std::span<const BlockName> names) {
  impl_->enqueue([&](EventBatch& queue) { queue.stored_by_name(tier, names); });
}

void Publisher::removed(Tier tier, std::span<const BlockName> names) {
  impl_->enqueue([&](EventBatch& queue) { queue.removed(tier, names); });
}

void Publisher::cleared() {
  impl_->enqueue([](EventBatch& queue) { queue.cleared(); });
}

void Publisher::cleared_tier(Tier tier) {
  impl_->enqueue([&](EventBatch& queue) { queue.cleared_tier(tier); });
}

std::vector<BlockName> Publisher::stored_tokens(std::span<const Token> tokens, std::optional<BlockName> parent,
                                                HashSeed seed, Tier tier) {
  const std::vector<LocalHash> locals = local_hashes(tokens, info().block_size, seed);
  std::optional<SequenceHash> last;
  if (parent) last = static_cast<SequenceHash>(*parent);
  std::vector<BlockName> names;
  std::vector<StoredBlock> blocks;
  for (const LocalHash local : locals) {
    last = sequence_hash(last, local);
    blocks.push_back({names.emplace_back(name_of(*last)), local});
  }
  stored(tier, parent, blocks);
  return names;
}

SourceInfo Publisher::info() const {
  const std::lock_guard guard(impl_->queue_mutex_);
  return impl_->info_;
}

void Publisher::set_info(const SourceInfo& info) {
  validate(info);
  impl_->caught_up([&] {
    impl_->announcer_.set_info(info);
    const std::lock_guard guard(impl_->queue_mutex_);
    impl_->info_ = info;
  });
}

void Publisher::set_load(std::uint32_t running_requests, std::uint32_t waiting_requests) {
  const std::lock_guard guard(impl_->queue_mutex_);
  impl_->info_.running_requests = running_requests;
  impl_->info_.waiting_requests = waiting_requests;
}

void Publisher::set_rates(const Rates& rates) {
  validate(rates);
  const std::lock_guard guard(impl_->queue_mutex_);
  impl_->info_.rates = rates;
}

bool Publisher::flush(std::chrono::milliseconds timeout) { return flush(timeout, nullptr); }

bool Publisher::flush(std::chrono::milliseconds timeout, const std::function<void()>& while_waiting) {
  const auto deadline = Clock::now() + timeout;
  if (!impl_->nats_.connected() && !impl_->nats_.flush(timeout, while_waiting)) return false;
  impl_->caught_up([] {});
  return impl_->nats_.flush(std::chrono::ceil<std::chrono::milliseconds>(deadline - Clock::now()), while_waiting);
}

void Publisher::dump(EventSink& sink) {
  EventBatch events;
  impl_->caught_up([&] { impl_->announcer_.mirror().dump(events); });
  events.play(sink);
}

PublisherStats Publisher::stats() const {
  const NatsConnection::Stats nats = impl_->nats_.stats();
  const std::lock_guard guard(impl_->announcer_mutex_);
  const Mirror& mirror = impl_->announcer_.mirror();
  const auto& held = mirror.held_blocks();
  return {impl_->nats_.connected(),
          nats.sent,
          nats.dropped,
          impl_->announcer_.snapshots_served(),
          held[0] + held[1] + held[2],
          mirror.orphans().size()};
}

void PublisherAccess::listen_for_prompts(Publisher& publisher, PromptListener listener) {
  publisher.impl_->caught_up([&] { publisher.impl_->announcer_.listen_for_prompts(std::move(listener)); });
}

void PublisherAccess::take_orders(Publisher& publisher, const PeerInfo& peer, OrderTaker taker) {
  {
    const std::lock_guard guard(publisher.impl_->orders_mutex_);
    publisher.impl_->order_taker_ = std::move(taker);
  }
  SourceInfo info = publisher.info();
  info.peer = peer;
  publisher.set_info(info);
}

void PublisherAccess::edit_mirror(Publisher& publisher, const std::function<void(Resolver&)>& change) {
  publisher.impl_->caught_up([&] { publisher.impl_->announcer_.edit(change); });
}

}  // namespace kvatlas
