#include "sync_lane.hpp"

#include "base/log.hpp"
#include "base/random.hpp"
#include "events/announcer.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_waiting_bytes_for_a_source = 32 << 20;
constexpr std::size_t max_waiting_bytes = 256 << 20;
constexpr auto tick_interval = 20ms;
// Long enough for a heartbeat from every publisher.
constexpr auto roll_call = Announcer::heartbeat_interval + 250ms;
// A message of up to this size takes less time to apply than a thread takes to wake.
constexpr std::size_t small_message_bytes = 2048;
// After so long without a message, the lane's thread is asleep.
constexpr auto quiet_time = 200us;

SyncOptions share_of(SyncOptions options) {
  options.max_concurrent_recoveries = (options.max_concurrent_recoveries + options.threads - 1) / options.threads;
  return options;
}

}  // namespace

SyncLane::SyncLane(Catalog& catalog, const SyncOptions& options, Sync::Ask ask, SyncObserver* observer,
                   BrokerAnswers broker_answers)
    : broker_answers_(std::move(broker_answers)),
      sync_(catalog, share_of(options), random_word(), std::move(ask), observer),
      roll_call_ends_(Clock::now() + roll_call),
      inbox_(max_waiting_bytes_for_a_source, max_waiting_bytes / options.threads) {}

void SyncLane::start() {
  thread_.post_or_throw([this] { run(); });
}

void SyncLane::stop() {
  {
    const std::lock_guard guard(mutex_);
    stopping_ = true;
  }
  arrived_.notify_one();
  thread_.close();
}

void SyncLane::receive(std::string_view sender, std::string_view message) {
  const Time now = Clock::now();
  std::unique_lock syncing(sync_mutex_, std::defer_lock);
  const bool is_quiet = message.size() <= small_message_bytes && syncing.try_lock() && now - last_applied_ > quiet_time;
  std::unique_lock lock(mutex_);
  if (is_quiet && inbox_.empty() && !stopping_) {
    lock.unlock();
    return apply(message, now);
  }
  if (syncing) syncing.unlock();
  inbox_.push(sender, message);
  lock.unlock();
  arrived_.notify_one();
}

void SyncLane::run() {
  Time next_tick = Clock::now();
  for (Time give_up = Time::max(); Clock::now() < give_up;) {
    std::unique_lock lock(mutex_);
    arrived_.wait_until(lock, next_tick, [this] { return stopping_ || !inbox_.empty(); });
    if (stopping_ && inbox_.empty()) return;
    if (stopping_) give_up = std::min(give_up, Clock::now() + 1s);
    lock.unlock();
    // A message leaves the inbox only under this lock, so receive() cannot overtake it.
    const std::lock_guard syncing(sync_mutex_);
    lock.lock();
    const std::optional<std::string> message = inbox_.pop();
    lock.unlock();
    const Time now = Clock::now();
    if (now >= next_tick) {
      next_tick = now + tick_interval;
      tick(now);
    }
    if (message) apply(*message, now);
  }
}

void SyncLane::apply(std::string_view message, Time now) {
  if (!status_.broker_answers) tick(now);
  last_applied_ = now;
  try {
    sync_.receive(message, now);
  } catch (const std::exception& error) {
    log::error("a publisher's message could not be applied: {}", error.what());
  }
}

void SyncLane::tick(Time now) {
  const bool answers = broker_answers_(now);
  try {
    sync_.tick(now, answers);
  } catch (const std::exception& error) {
    log::error("the publishers could not be checked: {}", error.what());
  }
  if (!answers) roll_call_ends_ = now + roll_call;
  const std::lock_guard guard(mutex_);
  status_.broker_answers = answers;
  status_.totals = sync_.totals();
  status_.first_sync_done |= now >= roll_call_ends_ && status_.totals.recovering == 0;
}

void SyncLane::remove(const SourceKey& key) {
  const std::lock_guard guard(sync_mutex_);
  sync_.remove(key);
}

void SyncLane::readmit(const SourceKey& key) {
  const std::lock_guard guard(sync_mutex_);
  sync_.readmit(key);
}

SyncLane::Status SyncLane::status() const {
  const std::lock_guard guard(mutex_);
  return status_;
}

}  // namespace kvatlas
