// Event loops, one for each thread.
//
// A socket, timer or client belongs to one loop, and is used and destroyed only on that loop's thread (or while the
// loop does not run). Nothing on a loop may block. Other threads reach it through post().
#pragma once

#include "base/time.hpp"

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <thread>
#include <vector>

namespace kvatlas::http {

using Task = std::function<void()>;

class Timer;
class Watch;

class EventLoop {
 public:
  explicit EventLoop(std::size_t index = 0);
  ~EventLoop();
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;

  /// Runs on the calling thread until stop(). It can be run again afterwards.
  void run();
  /// Thread-safe. Tasks posted earlier still run.
  void stop();
  /// Thread-safe. Tasks run in order, and never inside the call.
  void post(Task task);
  /// A post() for threads that may outlive the loop. Their tasks are then dropped.
  std::function<void(Task)> poster() const;

  /// When the loop last woke up; cheaper than the clock.
  Time now() const { return now_; }
  /// The loop's place in its pool, for state that is kept for each loop.
  std::size_t index() const { return index_; }

 private:
  friend Timer;
  friend Watch;
  struct Mailbox;
  struct Poller;

  void run_posted();
  void run_timers();

  std::size_t index_;
  Time now_;
  bool stopping_ = false;
  std::multimap<Time, Timer*> timers_;
  std::unique_ptr<Poller> poller_;
  std::shared_ptr<Mailbox> mailbox_;
};

/// Runs a task once, after a delay. Destroying the timer cancels it. The task may restart or destroy its timer.
class Timer {
 public:
  explicit Timer(EventLoop& loop) : loop_(loop) {}
  ~Timer() { cancel(); }
  Timer(const Timer&) = delete;
  Timer& operator=(const Timer&) = delete;

  /// Replaces what was pending.
  void start(Duration delay, Task task);
  void cancel();

 private:
  friend EventLoop;
  EventLoop& loop_;
  Task task_;
  std::multimap<Time, Timer*>::iterator place_;
};

/// Owns a file descriptor, and reports for as long as it is ready. Errors and hang-ups count as ready for everything.
class Watch {
 public:
  enum Interest : unsigned { none = 0, readable = 1, writable = 2, peer_closed = 4 };

  /// `on_ready` receives Interest bits, and may destroy the watch as its last act.
  Watch(EventLoop& loop, std::function<void(unsigned)> on_ready) : loop_(loop), on_ready_(std::move(on_ready)) {}
  ~Watch() { close(); }
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;

  /// Closes the present descriptor and takes over `fd`, with no interest yet.
  void open(int fd);
  void close();
  /// Costs a system call only if the interest changes.
  void want(unsigned interest);
  int fd() const { return fd_; }

 private:
  friend EventLoop;
  EventLoop& loop_;
  std::function<void(unsigned)> on_ready_;
  int fd_ = -1;
  unsigned interest_ = none;
};

/// Loops that each run on a thread of their own. It must outlive everything that lives on them.
class LoopPool {
 public:
  explicit LoopPool(std::size_t threads);
  ~LoopPool();

  std::size_t size() const { return loops_.size(); }
  EventLoop& operator[](std::size_t index) { return *loops_[index]; }

  /// Runs `task` on one loop and waits for it, passing on its exception. Not for the loops' own threads.
  /// This is how other threads create and destroy what lives on a loop.
  void run_on(std::size_t index, const Task& task);

 private:
  std::vector<std::unique_ptr<EventLoop>> loops_;
  std::vector<std::thread> threads_;
};

}  // namespace kvatlas::http
