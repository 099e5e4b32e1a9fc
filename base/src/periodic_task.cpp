#include "base/periodic_task.hpp"

#include <pthread.h>

#include <condition_variable>
#include <mutex>
#include <thread>

#include "base/log.hpp"

namespace kvatlas {

class PeriodicTask::Impl {
 public:
  Impl(const char* name, Duration interval, std::function<void()> step)
      : thread_([this, name, interval, step = std::move(step)] { run(name, interval, step); }) {}

  ~Impl() {
    raise(stopping_);
    thread_.join();
  }

  void wake() { raise(woken_); }

 private:
  void raise(bool& flag) {
    const std::lock_guard lock(mutex_);
    flag = true;
    changed_.notify_one();
  }

  void run(const char* name, Duration interval, const std::function<void()>& step) {
    pthread_setname_np(pthread_self(), name);
    while (true) {
      try {
        step();
      } catch (const std::exception& error) {
        log::error("a step of the thread {} failed: {}", name, error.what());
      }
      std::unique_lock lock(mutex_);
      changed_.wait_for(lock, interval, [this] { return stopping_ || woken_; });
      if (stopping_) return;
      woken_ = false;
    }
  }

  std::mutex mutex_;
  std::condition_variable changed_;
  bool woken_ = false;
  bool stopping_ = false;
  std::thread thread_;
};

PeriodicTask::PeriodicTask(const char* name, Duration interval, std::function<void()> step)
    : impl_(std::make_unique<Impl>(name, interval, std::move(step))) {}

PeriodicTask::~PeriodicTask() = default;

void PeriodicTask::wake() { impl_->wake(); }

}  // namespace kvatlas
