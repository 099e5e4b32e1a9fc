#include "routing/request_queue.hpp"

#include "tests/support/catch.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;
using Names = std::vector<std::string>;

/// Stands in for the selector: a request goes if there is room or its patience is spent.
struct Gate {
  explicit Gate(const QueueOptions& options = {}) : queue(options) {}

  RequestQueue::Id enter(const std::string& name, Ticket ticket = {}, Hold why = Hold::caches) {
    const auto attempt = [this, name, why](const Patience& patience, Time) {
      ++attempts;
      const bool may_go = room > 0 && why == Hold::caches && !patience.is_behind_cold_turns;
      if (!may_go && !patience.is_spent()) return why;
      room -= may_go ? 1 : 0;
      sent.push_back(name);
      return Hold::none;
    };
    return queue.enter(std::move(ticket), attempt, now);
  }

  Names release(int requests, Duration after = 1ms) {
    room = requests;
    queue.advance(now += after);
    return std::exchange(sent, {});
  }

  RequestQueue queue;
  Time now;
  int room = 0;
  int attempts = 0;
  Names sent;
};

TEST_CASE("queue: requests leave in order, as far as there is room") {
  Gate gate;
  CHECK_FALSE(gate.queue.first_patience().is_behind_others);
  for (const char* name : {"a", "b", "c"}) gate.enter(name);
  CHECK(gate.queue.first_patience().is_behind_cold_turns);
  CHECK(gate.release(0).empty());
  CHECK(gate.release(2) == Names{"a", "b"});
  CHECK(gate.release(2) == Names{"c"});
  CHECK(gate.queue.empty());
}

TEST_CASE("queue: a lower priority goes first, and tenants of one priority take turns") {
  Gate gate;
  for (const char* name : {"a1", "a2", "a3", "a4"}) gate.enter(name, {.tenant = "a"});
  CHECK(gate.release(1) == Names{"a1"});
  gate.enter("batch", {.tenant = "b", .priority = 1});
  for (const char* name : {"b1", "b2"}) gate.enter(name, {.tenant = "b"});
  gate.enter("urgent", {.tenant = "a", .priority = -1});
  CHECK(gate.release(9) == Names{"urgent", "a2", "b1", "a3", "b2", "a4", "batch"});
}

TEST_CASE("queue: nothing waits beyond the timeout or its own limit, whatever its priority") {
  Gate gate({.timeout = 300s});
  gate.enter("last", {.priority = 9});
  gate.enter("hasty", {.max_wait = 20s});
  gate.enter("patient", {.max_wait = 1h});
  CHECK(gate.release(0, 19s).empty());
  CHECK(gate.release(0, 1s) == Names{"hasty"});
  CHECK(gate.release(0, 279s).empty());
  CHECK(gate.release(0, 1s) == Names{"last", "patient"});
  CHECK(gate.queue.figures(gate.now).totals.overdue == 3);
}

TEST_CASE("queue: beyond either limit the oldest requests are sent") {
  Gate gate({.max_requests = 3, .max_bytes = 100});
  for (const char* name : {"a", "b", "c", "d"}) gate.enter(name, {.bytes = 30});
  CHECK(gate.release(0) == Names{"a"});
  gate.enter("e", {.bytes = 70});
  CHECK(gate.release(0) == Names{"b", "c"});
  gate.enter("huge", {.bytes = 101});
  CHECK(gate.release(0) == Names{"d", "e", "huge"});
  CHECK(gate.queue.figures(gate.now).bytes == 0);
}

TEST_CASE("queue: a request that leaves frees its place and is never tried again") {
  Gate gate({.max_requests = 2});
  const RequestQueue::Id id = gate.enter("gone");
  gate.enter("b");
  gate.queue.leave(id);
  gate.queue.leave(id);
  gate.enter("c");
  CHECK(gate.sent.empty());
  CHECK(gate.release(0, 1h) == Names{"b", "c"});
  CHECK(gate.queue.figures(gate.now).totals.abandoned == 1);
}

TEST_CASE("queue: neither a full pool nor a request's full worker holds up others") {
  Gate gate;
  gate.enter("other pool", {.pool = {"a"}}, Hold::all_workers_full);
  gate.enter("behind it", {.pool = {"a"}});
  gate.enter("waits for its worker", {.pool = {"b"}}, Hold::own_worker_full);
  gate.enter("passes", {.pool = {"b"}});
  CHECK(gate.release(9) == Names{"passes"});
  CHECK(gate.queue.figures(gate.now).lines.at({"a"}).requests == 2);
}

TEST_CASE("queue: a long line costs one attempt for each look") {
  Gate gate;
  for (int i = 0; i < 1000; ++i) gate.enter("a");
  for (int look = 0; look < 4; ++look) gate.release(0);
  gate.attempts = 0;
  gate.release(0);
  CHECK(gate.attempts == 1);
}

TEST_CASE("queue: requests that book no load leave one at a time") {
  Gate gate;
  for (const char* name : {"a", "b"}) gate.enter(name, {.books_load = false});
  CHECK(gate.release(9) == Names{"a"});
}

TEST_CASE("queue: once it is closed, nothing stays") {
  Gate gate;
  gate.enter("before");
  gate.queue.close(gate.now);
  gate.enter("after");
  CHECK(gate.sent == Names{"before", "after"});
}

}  // namespace
}  // namespace kvatlas
