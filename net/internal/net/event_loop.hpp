// Event loops, and the ways to wait on one. They are Asio's, behind an interface that is quick to compile.
//
// Each loop runs on one thread. A socket, timer, event or task belongs to one loop, and is used and destroyed only on
// that thread. Nothing on a loop may block: slow work goes to an Executor, through offload().
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <stop_token>

#include "base/executor.hpp"
#include "base/time.hpp"
#include "net/task.hpp"

namespace kvatlas::http {

class EventLoop {
 public:
  explicit EventLoop(std::size_t index = 0);

  /// Runs the loop on the calling thread until `task` has ended, and passes on its exception.
  void run(Task<> task);

  /// Has `action` run on the loop, never inside this call. It is thread-safe.
  void post(std::function<void()> action);
  /// Each runs its argument on a running loop, waits for it, and passes on its exception. This is how other threads
  /// create and destroy what lives on the loop. The loop's own thread must not call them.
  void call(const std::function<void()>& action);
  void call(Task<> task);

  /// The loop's place in its group, for state that is kept for each loop.
  std::size_t index() const { return index_; }
  boost::asio::io_context& context() { return context_; }

 private:
  std::size_t index_;
  boost::asio::io_context context_;
};

/// Loops that each run on a thread of their own. It must outlive everything that lives on them.
class LoopGroup {
 public:
  explicit LoopGroup(std::size_t threads);
  ~LoopGroup();

  std::size_t size() const { return loops_.size(); }
  EventLoop& operator[](std::size_t index) { return loops_[index]; }

 private:
  std::deque<EventLoop> loops_;
  Executor threads_;
};

/// Runs an action once, after a delay. Destroying the timer cancels it. The action may restart or destroy its timer.
class Timer {
 public:
  explicit Timer(EventLoop& loop);
  ~Timer() { cancel(); }
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;

  /// Replaces the action that was pending.
  void start(Duration delay, std::function<void()> action);
  void cancel();

 private:
  struct State;
  std::shared_ptr<State> state_;
};

/// Lets one coroutine wait for other code on its loop. A notice that comes before the wait is kept for it.
class Event {
 public:
  explicit Event(EventLoop& loop);
  ~Event();

  /// The waiter goes on later, never inside this call.
  void notify();
  /// False if a stop was requested, or the timeout passed, without a notice.
  Task<bool> wait(std::stop_token stop = {}, Duration timeout = Duration::max());

 private:
  struct State;
  std::unique_ptr<State> state_;
};

/// Coroutines that run side by side. Await join() before destroying it.
class TaskGroup {
 public:
  explicit TaskGroup(EventLoop& loop) : loop_(loop), idle_(loop) {}

  /// An exception that leaves the task is logged.
  void spawn(Task<> task);
  Task<> join();

 private:
  EventLoop& loop_;
  std::size_t running_ = 0;
  Event idle_;
};

/// Runs `work` on the executor while the loop goes on, and passes on its exception.
/// Throws RequestError with status 503 if the executor's queue is full.
Task<> offload(EventLoop& loop, Executor& executor, std::function<void()> work);

}  // namespace kvatlas::http
