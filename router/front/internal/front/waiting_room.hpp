// Lets a request's coroutine wait in the RequestQueue, and runs that queue on a thread of its own.
#pragma once

#include "base/periodic_task.hpp"
#include "front/large_bodies.hpp"
#include "routing/planner.hpp"
#include "routing/request_queue.hpp"

namespace kvatlas {

/// It is thread-safe, and must outlive the server.
class WaitingRoom {
 public:
  WaitingRoom(const QueueOptions& options, LargeBodies& large_bodies) : large_bodies_(large_bodies), queue_(options) {}

  /// Chooses a worker, or says why the request must wait. It may run on any thread, while the coroutine is suspended.
  using Attempt = std::function<std::optional<Held>(const Patience& patience, Time now)>;

  /// Makes attempts until one succeeds or throws, or the client hangs up. It sets `waited` if the first one was held.
  /// Throws RequestError with status 429 if the operator's cap holds the last one, and with 503 after close().
  http::Task<> pass(http::Exchange& exchange, Ticket& ticket, const Attempt& attempt, std::optional<Duration>& waited);

  /// Has the queue look at once, because a worker may have room now.
  void notice_room();
  /// Turns away the requests that wait, and any that would.
  void close();

  QueueFigures figures(Time now) const { return queue_.figures(now); }

 private:
  http::Task<> wait(http::Exchange& exchange, Ticket& ticket, const Attempt& attempt, std::optional<Duration>& waited);

  LargeBodies& large_bodies_;
  RequestQueue queue_;
  std::atomic<bool> is_closed_ = false;
  PeriodicTask thread_{"kvatlas-queue", RequestQueue::period, [this] { queue_.advance(Clock::now()); }};
};

}  // namespace kvatlas
