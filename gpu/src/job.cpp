#include "job.hpp"

#include <algorithm>
#include <stdexcept>
#include <thread>

namespace kvatlas::gpu {
namespace {

// Waking from a sleep costs as much as moving several blocks, so a waiter first polls the GPU for this long.
constexpr std::chrono::milliseconds max_spin{20};

/// False also if CUDA has failed: the job's own thread reports that.
bool passes_within(const EventPtr& event, std::chrono::milliseconds limit) {
  if (!event) return false;
  const auto deadline = Clock::now() + limit;
  try {
    while (!event->passed()) {
      if (Clock::now() >= deadline) return false;
      std::this_thread::yield();
    }
    return true;
  } catch (const std::runtime_error&) {
    return false;
  }
}

}  // namespace

Job::Job(Transfer transfer, std::shared_ptr<EngineState> engine)
    : transfer_(std::move(transfer)),
      engine_(std::move(engine)),
      block_count_(static_cast<std::uint32_t>(transfer_.blocks.size())),
      layers_(transfer_.layers.value_or(LayerRange{0, transfer_.from->layout().layers()})),
      range_(content_range(transfer_.from->layout(), layers_)),
      unfinished_blocks_(block_count_) {
  if (writes_to_disk()) result_.checksums.resize(block_count_);
  ++engine_->unfinished_jobs;
}

void Job::check_not_cancelled() const {
  if (cancelled_) throw std::runtime_error("the transfer was cancelled");
  if (engine_->closing) throw std::runtime_error("the transfer was cancelled: its engine is shutting down");
  check_deadline();
}

void Job::check_deadline() const {
  if (transfer_.deadline && Clock::now() >= *transfer_.deadline) {
    throw std::runtime_error("the transfer missed its deadline");
  }
}

void Job::note_start() {
  const std::lock_guard lock(mutex_);
  if (!result_.started) result_.started = Clock::now();
}

void Job::set_last_event(EventPtr event) {
  const std::lock_guard lock(mutex_);
  last_event_ = std::move(event);
}

EventPtr Job::last_event() {
  const std::lock_guard lock(mutex_);
  return last_event_;
}

void Job::fail(Slice slice, const std::string& error) {
  const std::lock_guard lock(mutex_);
  if (result_.failed.empty() && slice.count) result_.error = error;
  for (std::uint32_t i = 0; i < slice.count; ++i) result_.failed.push_back(slice.first + i);
}

void Job::finish(std::uint32_t blocks) {
  if (unfinished_blocks_.fetch_sub(blocks) != blocks) return;
  transfer_ = {};  // a completion that is kept must not keep the storages
  --engine_->unfinished_jobs;
  std::vector<Callback> callbacks;
  EventPtr event;
  {
    const std::lock_guard lock(mutex_);
    std::ranges::sort(result_.failed);
    result_.failed.erase(std::unique(result_.failed.begin(), result_.failed.end()), result_.failed.end());
    complete_ = true;
    callbacks.swap(callbacks_);
    event.swap(last_event_);
  }
  completed_.notify_all();
  for (const Callback& callback : callbacks) call(callback);
}

void Job::call(const Callback& callback) const {
  try {
    callback(result_);
  } catch (...) {  // there is no caller to give it to, and it must not end the process
  }
}

bool Completion::ready() const { return wait_for({}).has_value(); }

TransferResult Completion::wait() const {
  if (passes_within(job_->last_event(), max_spin)) return {};
  std::unique_lock lock(job_->mutex_);
  job_->completed_.wait(lock, [this] { return job_->complete_; });
  return job_->result_;
}

std::optional<TransferResult> Completion::wait_for(std::chrono::milliseconds timeout) const {
  timeout = std::clamp<std::chrono::milliseconds>(timeout, {}, std::chrono::years(10));
  const auto deadline = Clock::now() + timeout;
  if (passes_within(job_->last_event(), std::min(timeout, max_spin))) return TransferResult{};
  std::unique_lock lock(job_->mutex_);
  if (!job_->complete_ && timeout.count())
    job_->completed_.wait_until(lock, deadline, [this] { return job_->complete_; });
  return job_->complete_ ? std::optional(job_->result_) : std::nullopt;
}

void Completion::then(std::function<void(const TransferResult&)> callback) const {
  std::unique_lock lock(job_->mutex_);
  if (!job_->complete_) return job_->callbacks_.push_back(std::move(callback));
  lock.unlock();
  job_->call(callback);
}

void Completion::order_before(Stream stream) const {
  if (const EventPtr event = job_->last_event()) return event->order_before(stream);
  wait();
}

void Completion::cancel() const { job_->cancel(); }

}  // namespace kvatlas::gpu
