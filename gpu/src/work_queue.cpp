#include "gpu/src/work_queue.hpp"

#include <pthread.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

namespace kvatlas::gpu {

struct WorkQueue::State {
  std::size_t max_threads = 0;
  std::mutex mutex;
  std::condition_variable wake;
  std::deque<std::function<void()>> tasks;
  std::vector<std::thread> threads;
  std::size_t idle_threads = 0;
  bool closed = false;

  void work() {
    pthread_setname_np(pthread_self(), "kvatlas-xfer");
    while (const auto task = next()) task();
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
};

WorkQueue::WorkQueue(std::size_t max_threads) : state_(std::make_shared<State>()) { state_->max_threads = max_threads; }

void WorkQueue::push(std::function<void()> task) {
  State& state = *state_;
  std::unique_lock lock(state.mutex);
  if (!state.closed && state.tasks.size() >= state.idle_threads && state.threads.size() < state.max_threads) {
    try {
      state.threads.emplace_back([shared = state_] { shared->work(); });
    } catch (const std::system_error&) {
      state.max_threads = state.threads.size();
    }
  }
  if (state.threads.empty()) {
    lock.unlock();
    return task();
  }
  state.tasks.push_back(std::move(task));
  state.wake.notify_one();
}

void WorkQueue::close() {
  std::vector<std::thread> threads;
  {
    const std::lock_guard lock(state_->mutex);
    state_->closed = true;
    threads.swap(state_->threads);
  }
  state_->wake.notify_all();
  for (std::thread& thread : threads) thread.get_id() == std::this_thread::get_id() ? thread.detach() : thread.join();
}

}  // namespace kvatlas::gpu
