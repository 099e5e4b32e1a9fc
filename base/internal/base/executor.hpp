// Runs work on background threads. For work that repeats, see periodic_task.hpp.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>

namespace kvatlas {

/// Starts tasks in the order of their arrival, on threads that are created as they are needed. With one thread, each
/// task ends before the next begins. An exception that leaves a task is logged. Every method is thread-safe.
class Executor {
 public:
  /// `name` is a literal of up to 15 characters, which the threads show in `top` and in debuggers.
  Executor(const char* name, std::size_t max_threads, std::size_t max_waiting_tasks);
  ~Executor() { close(); }
  Executor(const Executor&) = delete;
  Executor& operator=(const Executor&) = delete;

  /// Returns false, and leaves `task` as it was, if the queue is full or closed or no thread can be started.
  [[nodiscard]] bool post(std::function<void()>&& task);

  /// Refuses further tasks, and returns once the others have run. Called from a task, it waits for the other threads.
  void close();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace kvatlas
