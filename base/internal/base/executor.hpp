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

/// Calls `job(0)` to `job(count - 1)` on up to `threads` threads, of which the caller's is one, and returns when all
/// have ended. If a job throws, those that have not begun are skipped and the first exception is rethrown.
void run_in_parallel(const char* name, std::size_t count, std::size_t threads,
                     const std::function<void(std::size_t)>& job);

}  // namespace kvatlas
