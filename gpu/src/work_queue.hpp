#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace kvatlas::gpu {

/// Runs tasks in order of arrival, on threads that start as they are needed. Tasks must not throw.
class WorkQueue {
 public:
  explicit WorkQueue(std::size_t max_threads);
  ~WorkQueue() { close(); }
  WorkQueue(const WorkQueue&) = delete;
  WorkQueue& operator=(const WorkQueue&) = delete;

  /// Runs the task on the caller's thread if the queue is closed or no thread can be started.
  void push(std::function<void()> task);

  /// Returns once every task has run. Called from a task, it waits only for the other threads.
  void close();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kvatlas::gpu
