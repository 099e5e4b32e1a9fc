#include "front/waiting_room.hpp"

#include "base/request_error.hpp"

namespace kvatlas {
namespace {

RequestError over_the_cap() {
  return {429, "every worker that could take the request has --max-worker-requests of them; try again later"};
}

}  // namespace

http::Task<> WaitingRoom::pass(http::Exchange& exchange, Ticket& ticket, const Attempt& attempt,
                               std::optional<Duration>& waited) {
  const Patience patience = queue_.first_patience();
  std::optional<Held> held;
  const auto try_at_once = [&] { held = attempt(patience, Clock::now()); };
  co_await large_bodies_.run(exchange, exchange.request().body, try_at_once);
  if (!held) co_return;
  if (patience.is_spent()) throw over_the_cap();
  ticket.pool = std::move(held->pool);
  co_await wait(exchange, ticket, attempt, waited);
}

http::Task<> WaitingRoom::wait(http::Exchange& exchange, Ticket& ticket, const Attempt& attempt,
                               std::optional<Duration>& waited) {
  http::EventLoop& loop = exchange.loop();
  // If the client hangs up, the notice may arrive after this coroutine has ended.
  const auto has_left = std::make_shared<http::Event>(loop);
  std::exception_ptr error;
  const auto try_to_leave = [&](const Patience& patience, Time now) {
    try {
      // Sent now, it would only be cut off at --drain-timeout, and its client can still turn to another replica.
      if (is_closed_) throw RequestError(503, "this router is stopping; send the request again");
      if (const std::optional<Held> held = attempt(patience, now)) {
        if (!patience.is_spent()) return held->why;
        throw over_the_cap();
      }
    } catch (const std::exception&) {
      error = std::current_exception();
    }
    loop.post([has_left] { has_left->notify(); });
    return Hold::none;
  };

  const Time entered = Clock::now();
  const RequestQueue::Id id = queue_.enter(std::move(ticket), try_to_leave, entered);
  thread_.wake();
  co_await has_left->wait(exchange.hang_up());
  queue_.leave(id);
  waited = Clock::now() - entered;
  if (error) std::rethrow_exception(error);
}

void WaitingRoom::notice_room() {
  if (!queue_.empty()) thread_.wake();
}

void WaitingRoom::close() {
  is_closed_ = true;
  queue_.close(Clock::now());
}

}  // namespace kvatlas
