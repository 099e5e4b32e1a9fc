#include "transport/nats_connection.hpp"

#include <nats/nats.h>

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <optional>
#include <random>
#include <utility>

#include "base/executor.hpp"
#include "base/log.hpp"
#include "base/random.hpp"
#include "base/time.hpp"
#include "nats_link.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

constexpr auto link_check_interval = 100ms;
constexpr auto retry_wait = 200ms;  // and up to as much again, so that a fleet does not return all at once

struct Outgoing {
  std::string subject;
  std::string data;
  std::string reply;

  std::size_t size_bytes() const { return sizeof(Outgoing) + subject.size() + data.size() + reply.size(); }
};

bool is_subject(std::string_view subject) {
  return !subject.empty() && subject.size() <= 2048 && !subject.starts_with('.') && !subject.ends_with('.') &&
         subject.find("..") == std::string_view::npos &&
         std::ranges::none_of(subject, [](char c) { return static_cast<unsigned char>(c) <= ' '; });
}

}  // namespace

class NatsConnection::Impl {
 public:
  Impl(const NatsOptions& options, std::string_view name, std::size_t max_queue_bytes)
      : options_(options), name_(name), urls_(split_nats_urls(options.url)), max_queue_bytes_(max_queue_bytes) {
    check_nats_options(options);
    thread_.post_or_throw([this] { run(); });
  }

  ~Impl() {
    {
      const std::lock_guard guard(mutex_);
      stopping_ = true;
    }
    work_.notify_one();
    thread_.close();
    for (const auto& subscription : subscriptions_) {
      const std::lock_guard guard(subscription->mutex);
      subscription->handler = nullptr;
    }
  }

 private:
  friend class NatsConnection;

  void run() {
    std::minstd_rand random(random_word());
    std::vector<std::string> servers = urls_;
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      lock.unlock();
      std::shuffle(servers.begin(), servers.end(), random);
      const std::vector<std::string> others = connect_and_serve(servers);
      if (!others.empty()) learn_cluster(others, servers);
      lock.lock();
      if (away_) work_.wait_for(lock, retry_wait + random() % 200 * 1ms, [this] { return stopping_; });
      away_ = true;
    }
    nats_ReleaseThreadMemory();
  }

  // Servers that the cluster announced are reached with the scheme and credentials of the first given URL.
  void learn_cluster(const std::vector<std::string>& others, std::vector<std::string>& servers) const {
    const std::string& first = urls_.front();
    const std::size_t at = first.rfind('@');
    const std::string prefix = at == std::string::npos ? "nats://" : first.substr(0, at + 1);
    servers = urls_;
    for (const std::string& address : others) {
      if (std::ranges::count(servers, prefix + address) == 0) servers.push_back(prefix + address);
    }
  }

  /// Serves the first server that accepts, until it fails. Returns the addresses of the servers that were announced.
  std::vector<std::string> connect_and_serve(const std::vector<std::string>& servers) {
    std::string failure;
    for (const std::string& url : servers) {
      std::optional<NatsLink> link;
      try {
        link.emplace(options_, url, name_);
      } catch (const std::exception& error) {
        failure = fmt::format("cannot reach NATS at {}: {}", without_secrets(url), error.what());
        const std::lock_guard guard(mutex_);
        if (stopping_) return {};
        continue;
      }
      std::vector<std::string> cluster = serve(*link, without_secrets(url));
      if (std::ranges::count(urls_, url) == 0) cluster.emplace_back(address_of(url));
      return cluster;
    }
    const std::lock_guard guard(mutex_);
    if (!std::exchange(reported_away_, true)) log::warn("{}: {}; trying again until it is back", name_, failure);
    last_error_ = failure;
    away_ = true;
    drop_queue();
    return {};
  }

  std::vector<std::string> serve(NatsLink& link, const std::string& shown_url) {
    const auto started = Clock::now();
    log::info("{}: connected to NATS at {}", name_, shown_url);
    std::vector<std::string> others;
    std::size_t subscribed = 0;
    auto next_check = started;
    std::unique_lock lock(mutex_);
    connected_ = true;
    away_ = reported_away_ = false;
    last_error_.clear();
    max_payload_ = link.max_payload();
    ++stats_.connections;
    for (bool alive = true; alive && !stopping_;) {
      const std::vector fresh(subscriptions_.begin() + static_cast<std::ptrdiff_t>(subscribed), subscriptions_.end());
      subscribed = subscriptions_.size();
      const std::deque<Outgoing> messages = std::exchange(queue_, {});
      const std::uint64_t flushes = flushes_asked_;
      const bool must_flush = flushes > flushes_done_;
      lock.unlock();

      for (const auto& subscription : fresh) link.subscribe(subscription);
      std::size_t sent = 0;
      std::size_t bytes = 0;
      for (const Outgoing& message : messages) {
        sent += link.alive() && link.publish(message.subject, message.data, message.reply);
        bytes += message.size_bytes();
      }
      const bool flushed = must_flush && link.alive() && link.flush();
      std::string refusal;
      if (const auto now = Clock::now(); now >= next_check) {
        next_check = now + link_check_interval;
        refusal = link.refusal();
        others = link.other_servers();
      }
      alive = link.alive();

      lock.lock();
      queue_bytes_ -= bytes;
      stats_.sent += sent;
      stats_.dropped += messages.size() - sent;
      if (!refusal.empty() && last_error_.empty()) log::error("{}: the NATS server refused: {}", name_, refusal);
      if (!refusal.empty()) last_error_ = refusal;
      if (flushed) {
        flushes_done_ = flushes;
        flushed_.notify_all();
      }
      work_.wait_for(lock, link_check_interval, [&] {
        return !alive || stopping_ || !queue_.empty() || flushes_asked_ > flushes_done_ ||
               subscribed < subscriptions_.size();
      });
    }
    connected_ = false;
    // After a link that lasted, the next server is tried at once.
    away_ = Clock::now() - started < 1s;
    drop_queue();
    if (!stopping_) {
      last_error_ = fmt::format("lost the connection to NATS at {}", shown_url);
      log::warn("{}: {}", name_, last_error_);
    }
    return others;
  }

  void drop_queue() {
    stats_.dropped += queue_.size();
    queue_.clear();
    queue_bytes_ = 0;
  }

  const NatsOptions options_;
  const std::string name_;
  const std::vector<std::string> urls_;
  const std::size_t max_queue_bytes_;

  std::mutex mutex_;
  std::condition_variable work_;
  std::condition_variable flushed_;
  std::deque<Outgoing> queue_;
  std::size_t queue_bytes_ = 0;  // with the messages that are being sent
  std::vector<std::shared_ptr<NatsSubscription>> subscriptions_;
  std::uint64_t flushes_asked_ = 0;
  std::uint64_t flushes_done_ = 0;
  bool connected_ = false;
  // Messages wait for the first attempt to connect. After a failure they would only grow stale, and are dropped.
  bool away_ = false;
  bool reported_away_ = false;
  bool stopping_ = false;
  std::string last_error_;
  std::size_t max_payload_ = 1 << 20;
  Stats stats_;
  Executor thread_{"kvatlas-nats", 1, 1};
};

NatsConnection::NatsConnection(const NatsOptions& options, std::string_view name, std::size_t max_queue_bytes)
    : impl_(std::make_unique<Impl>(options, name, max_queue_bytes)) {}

NatsConnection::~NatsConnection() = default;

void NatsConnection::subscribe(const std::string& subject, Handler handler) {
  if (!is_subject(subject)) throw std::invalid_argument(fmt::format("'{}' is not a NATS subject", subject));
  auto subscription = std::make_shared<NatsSubscription>();
  subscription->subject = subject;
  subscription->handler = std::move(handler);
  const std::lock_guard guard(impl_->mutex_);
  impl_->subscriptions_.push_back(std::move(subscription));
  impl_->work_.notify_one();
}

bool NatsConnection::publish(std::string subject, std::string data, std::string reply) {
  Outgoing message{std::move(subject), std::move(data), std::move(reply)};
  {
    const std::lock_guard guard(impl_->mutex_);
    if (impl_->away_ || impl_->queue_bytes_ + message.size_bytes() > impl_->max_queue_bytes_ ||
        !is_subject(message.subject)) {
      ++impl_->stats_.dropped;
      return false;
    }
    impl_->queue_bytes_ += message.size_bytes();
    impl_->queue_.push_back(std::move(message));
  }
  impl_->work_.notify_one();
  return true;
}

bool NatsConnection::flush(std::chrono::milliseconds timeout, const std::function<void()>& while_waiting) {
  constexpr std::chrono::milliseconds slice{100};
  std::unique_lock lock(impl_->mutex_);
  const std::uint64_t own = ++impl_->flushes_asked_;
  impl_->work_.notify_one();
  const auto done = [&] { return impl_->flushes_done_ >= own; };
  for (; while_waiting && timeout > slice; timeout -= slice) {
    if (impl_->flushed_.wait_for(lock, slice, done)) return true;
    lock.unlock();
    while_waiting();
    lock.lock();
  }
  return impl_->flushed_.wait_for(lock, timeout, done);
}

bool NatsConnection::connected() const {
  const std::lock_guard guard(impl_->mutex_);
  return impl_->connected_;
}

std::string NatsConnection::last_error() const {
  const std::lock_guard guard(impl_->mutex_);
  return impl_->last_error_;
}

std::size_t NatsConnection::max_payload() const {
  const std::lock_guard guard(impl_->mutex_);
  return impl_->max_payload_;
}

NatsConnection::Stats NatsConnection::stats() const {
  const std::lock_guard guard(impl_->mutex_);
  return impl_->stats_;
}

}  // namespace kvatlas
