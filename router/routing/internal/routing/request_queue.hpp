// The requests that wait at the router, and the order in which they get to try again.
//
// The queue does not decide who must wait: the selector does that, each time that a request tries to leave (see
// select/admission.hpp). The queue keeps one line for each pool, and guarantees the following.
//
// 1. A line is ordered by priority, then by turns among tenants, and then by arrival.
// 2. Every request gets a last try, with its patience spent, at its deadline.
// 3. Beyond the limits on requests and bytes, the oldest requests get that last try early.
//
// It is thread-safe, does no I/O and reads no clock. The proxy and the simulator both use it.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <set>

#include "routing/queue_figures.hpp"
#include "routing/select/selector.hpp"

namespace kvatlas {

struct Ticket {
  PoolName pool;
  std::string tenant;
  /// The lowest goes first.
  std::int64_t priority = 0;
  /// The memory that it holds while it waits.
  std::size_t bytes = 0;
  /// It counts only if it is shorter than the queue's timeout.
  std::optional<Duration> max_wait;
  /// If false, it adds no load when it leaves, so the next one must give its client time to do that.
  bool books_load = true;
};

class RequestQueue {
 public:
  using Id = std::uint64_t;
  /// Tries to send a request. The request leaves the queue if this returns Hold::none or its patience was spent.
  /// It runs under the queue's lock, on whichever thread called the queue, and must neither throw nor call the queue.
  using Attempt = std::function<Hold(const Patience& patience, Time now)>;

  explicit RequestQueue(const QueueOptions& options) : options_(options) {}

  bool empty() const { return size_ == 0; }
  /// The patience for a request's first try, which it makes before it enters.
  Patience first_patience() const;

  Id enter(Ticket ticket, Attempt attempt, Time now);
  /// Takes a request out unless it has left. Either way, its attempt is not running and will not run again.
  void leave(Id id);

  /// Lets the requests try whose turn it is. Call it every `period` while the queue is not empty.
  void advance(Time now);
  static constexpr Duration period = std::chrono::milliseconds(50);

  /// Gives every request its last try, and so every later one as it enters.
  void close(Time now);

  QueueFigures figures(Time now) const;

 private:
  /// A request's place in its line.
  struct Place {
    std::int64_t priority;
    /// Each tenant has one request in each round.
    std::uint64_t round;
    Id id;

    friend auto operator<=>(const Place&, const Place&) = default;
  };
  struct Waiter {
    Ticket ticket;
    Attempt attempt;
    Place place;
    Time entered;
    Time deadline;
    /// While it is behind other cold turns, only a change in the caches can help it, so it seldom tries.
    Time next_look;
  };
  struct Tenant {
    std::size_t waiting = 0;
    std::uint64_t next_round = 0;
  };
  struct Line {
    std::map<Place, Waiter*> order;
    std::map<std::pair<std::int64_t, std::string>, Tenant> tenants;
  };

  void advance_line(Line& line, Time now, std::vector<Id>& sent);
  void give_last_try(Id id, Time now);
  void remove(Id id);

  const QueueOptions options_;
  std::atomic<std::size_t> size_ = 0;

  mutable std::mutex mutex_;
  /// The oldest is first.
  std::map<Id, Waiter> waiters_;
  std::map<PoolName, Line> lines_;
  std::set<std::pair<Time, Id>> deadlines_;
  std::size_t bytes_ = 0;
  bool is_closed_ = false;
  QueueTotals totals_;
};

}  // namespace kvatlas
