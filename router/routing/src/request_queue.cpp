#include "routing/request_queue.hpp"

#include <algorithm>

namespace kvatlas {
namespace {

/// This bounds the time for which advance() holds the lock.
constexpr int max_tries_in_a_line = 256;
/// A request that is behind other cold turns still tries this often in its time, in case another has cached its prefix.
constexpr int looks_in_a_wait = 64;

}  // namespace

Patience RequestQueue::first_patience() const {
  if (options_.timeout == Duration::zero()) return {.used = 1};
  const bool others_wait = !empty();
  return {.is_behind_cold_turns = others_wait, .is_behind_others = others_wait};
}

RequestQueue::Id RequestQueue::enter(Ticket ticket, Attempt attempt, Time now) {
  const std::lock_guard lock(mutex_);
  const Id id = ++totals_.entered;
  Line& line = lines_[ticket.pool];
  Tenant& tenant = line.tenants[{ticket.priority, ticket.tenant}];
  const auto first_of_priority = line.order.lower_bound({ticket.priority, 0, 0});
  const bool has_equals = first_of_priority != line.order.end() && first_of_priority->first.priority == ticket.priority;
  const Place place{ticket.priority, std::max(tenant.next_round, has_equals ? first_of_priority->first.round : 0), id};
  tenant = {tenant.waiting + 1, place.round + 1};

  const Time deadline = now + std::min(options_.timeout, ticket.max_wait.value_or(Duration::max()));
  bytes_ += ticket.bytes;
  deadlines_.emplace(deadline, id);
  line.order[place] =
      &waiters_.emplace(id, Waiter{std::move(ticket), std::move(attempt), place, now, deadline}).first->second;
  size_ = waiters_.size();

  while (!waiters_.empty() && (is_closed_ || waiters_.size() > options_.max_requests || bytes_ > options_.max_bytes)) {
    ++totals_.pushed_out;
    give_last_try(waiters_.begin()->first, now);
  }
  return id;
}

void RequestQueue::leave(Id id) {
  const std::lock_guard lock(mutex_);
  if (!waiters_.contains(id)) return;
  ++totals_.abandoned;
  remove(id);
}

void RequestQueue::advance(Time now) {
  if (empty()) return;
  const std::lock_guard lock(mutex_);
  while (!deadlines_.empty() && deadlines_.begin()->first <= now) {
    ++totals_.overdue;
    give_last_try(deadlines_.begin()->second, now);
  }
  std::vector<Id> sent;
  for (auto& [pool, line] : lines_) advance_line(line, now, sent);
  for (const Id id : sent) remove(id);
}

void RequestQueue::advance_line(Line& line, Time now, std::vector<Id>& sent) {
  Patience patience;
  int tries = 0;
  for (const auto& [place, waiter] : line.order) {
    if (patience.is_behind_cold_turns && now < waiter->next_look) continue;
    if (++tries > max_tries_in_a_line) return;
    patience.waited = std::max(now - waiter->entered, Duration::zero());
    patience.used = to_seconds(patience.waited) / to_seconds(waiter->deadline - waiter->entered + Duration(1));
    switch (waiter->attempt(patience, now)) {
      case Hold::none:
        sent.push_back(place.id);
        if (!waiter->ticket.books_load) return;
        break;
      case Hold::caches:
        patience.is_behind_cold_turns = true;
        waiter->next_look = now + options_.timeout / looks_in_a_wait;
        break;
      case Hold::own_worker_full:
        break;
      case Hold::all_workers_full:
        return;
    }
  }
}

void RequestQueue::close(Time now) {
  const std::lock_guard lock(mutex_);
  is_closed_ = true;
  while (!waiters_.empty()) give_last_try(waiters_.begin()->first, now);
}

void RequestQueue::give_last_try(Id id, Time now) {
  const Waiter& waiter = waiters_.at(id);
  waiter.attempt({.waited = now - waiter.entered, .used = 1}, now);
  remove(id);
}

void RequestQueue::remove(Id id) {
  const auto entry = waiters_.extract(id);
  const Waiter& waiter = entry.mapped();
  size_ = waiters_.size();
  bytes_ -= waiter.ticket.bytes;
  deadlines_.erase({waiter.deadline, id});
  Line& line = lines_.at(waiter.ticket.pool);
  line.order.erase(waiter.place);
  const auto tenant = line.tenants.find({waiter.ticket.priority, waiter.ticket.tenant});
  if (--tenant->second.waiting == 0) line.tenants.erase(tenant);
  if (line.order.empty()) lines_.erase(waiter.ticket.pool);
}

QueueFigures RequestQueue::figures(Time now) const {
  const std::lock_guard lock(mutex_);
  QueueFigures figures{.bytes = bytes_, .totals = totals_};
  for (const auto& [id, waiter] : waiters_) {
    QueueFigures::Line& line = figures.lines[waiter.ticket.pool];
    ++line.requests;
    line.longest_wait = std::max(line.longest_wait, now - waiter.entered);
  }
  return figures;
}

}  // namespace kvatlas
