#include "base/executor.hpp"

#include <pthread.h>

#include <algorithm>
#include <atomic>
#include <condition_variable>
#include <deque>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "base/log.hpp"

namespace kvatlas {

/// The threads share it, because a task may destroy its own executor.
struct Executor::State {
  State(const char* thread_name, std::size_t most_threads, std::size_t most_tasks)
      : name(thread_name), max_threads(most_threads), max_waiting_tasks(most_tasks) {}

  void work() {
    pthread_setname_np(pthread_self(), name);
    while (const auto task = next()) {
      try {
        task();
      } catch (const std::exception& error) {
        log::error("a task on the thread {} failed: {}", name, error.what());
      }
    }
  }

  std::function<void()> next() {
    std::unique_lock lock(mutex);
    ++idle_threads;
    wake.wait(lock, [this] { return closed || !tasks.empty(); });
    --idle_threads;
    if (tasks.empty()) return nullptr;
    auto task = std::move(tasks.front());
    tasks.pop_front();
    return task;
  }

  const char* const name;
  const std::size_t max_threads;
  const std::size_t max_waiting_tasks;

  std::mutex mutex;
  std::condition_variable wake;
  std::deque<std::function<void()>> tasks;
  std::vector<std::thread> threads;
  std::size_t idle_threads = 0;
  bool closed = false;
};

Executor::Executor(const char* name, std::size_t max_threads, std::size_t max_waiting_tasks)
    : state_(std::make_shared<State>(name, max_threads, max_waiting_tasks)) {}

bool Executor::post(std::function<void()>&& task) {
  State& state = *state_;
  const std::lock_guard lock(state.mutex);
  if (state.closed || state.tasks.size() >= state.max_waiting_tasks) return false;
  if (state.tasks.size() >= state.idle_threads && state.threads.size() < state.max_threads) {
    try {
      state.threads.emplace_back([shared = state_] { shared->work(); });
    } catch (const std::system_error&) {
      if (state.threads.empty()) return false;
    }
  }
  state.tasks.push_back(std::move(task));
  state.wake.notify_one();
  return true;
}

void Executor::close() {
  std::vector<std::thread> threads;
  {
    const std::lock_guard lock(state_->mutex);
    state_->closed = true;
    threads.swap(state_->threads);
  }
  state_->wake.notify_all();
  for (std::thread& thread : threads) thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
}

void run_in_parallel(const char* name, std::size_t count, std::size_t threads,
                     const std::function<void(std::size_t)>& job) {
  std::atomic<std::size_t> next{0};
  std::atomic<bool> failed{false};
  std::exception_ptr first_error;
  const auto take_jobs = [&] {
    try {
      for (std::size_t index = next++; index < count && !failed; index = next++) job(index);
    } catch (...) {
      if (!failed.exchange(true)) first_error = std::current_exception();
    }
  };
  Executor helpers(name, threads, threads);
  for (std::size_t started = 1; started < std::min(threads, count) && helpers.post(take_jobs);) ++started;
  take_jobs();
  helpers.close();
  if (first_error) std::rethrow_exception(first_error);
}

}  // namespace kvatlas
