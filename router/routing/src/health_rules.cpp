#include "routing/health_rules.hpp"

#include <algorithm>
#include <utility>

#include "base/log.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

/// Each of these counts failures in a row.
constexpr int checks_to_fail = 3;
constexpr int failures_to_probe = 2;
constexpr int confirmed_failures_to_eject = 3;
constexpr int rejections_to_doubt = 3;
constexpr int rejections_to_doubt_despite_probe = 16;

constexpr Duration suspect_for = 1s;
/// Clients cannot make a server be probed more often than this, and a probe that passed speaks for it this long.
constexpr Duration probe_interval = 2s;
/// A server is probed after this long without output if its siblings have some, and after the longer time in any case.
/// It counts as stalled once the probe has waited as long again.
constexpr Duration quiet_time = 1500ms;
constexpr Duration long_quiet_time = 10s;

constexpr Duration first_back_off = 2s;
constexpr Duration max_back_off = 60s;
/// An overload passes quickly, and the server's capacity is needed.
constexpr Duration max_overload_back_off = 4s;
/// For this long after its return, one confirmed failure ejects a server again.
constexpr Duration probation = 60s;

constexpr Duration crash_window = 10s;
constexpr std::size_t max_remembered_outages = 8;

bool sibling_had_output(const FleetPool& pool, const Server& server, Time since) {
  return std::ranges::any_of(pool.by_server, [&](const FleetSource* other) {
    return other->server.get() != &server && other->server->last_output.load() > since;
  });
}

/// The sibling in service that has shown most recently that it works.
std::shared_ptr<Server> best_sibling(const FleetPool& pool, const Server& server) {
  std::shared_ptr<Server> best;
  for (const FleetSource* other : pool.by_server) {
    if (other->server.get() == &server || !other->in_service() || other->stalled) continue;
    if (!best || other->server->last_output.load() > best->last_output.load()) best = other->server;
  }
  return best;
}

Health health_after(FailureKind kind) {
  if (kind == FailureKind::connect) return Health::unreachable;
  return kind == FailureKind::timeout ? Health::unresponsive : Health::failing;
}

}  // namespace

void HealthRules::on_probe_due(std::function<void()> action) {
  const std::lock_guard lock(mutex_);
  on_probe_due_ = std::move(action);
}

void HealthRules::set_down(Record& record, bool down, Time now) {
  if (std::exchange(record.is_down, down) || !down) return;
  if (record.went_down.size() == max_remembered_outages) record.went_down.erase(record.went_down.begin());
  record.went_down.push_back(now);
}

void HealthRules::on_check(const FleetSource& source, const Failure* failure, bool asleep, Time started, Time now) {
  if (failure != nullptr && failure->kind == FailureKind::router)
    return on_failure(source.server, *failure, {}, started, now);
  const bool computes = source.last_progress() > started;
  const std::lock_guard lock(mutex_);
  Record& record = records_[source.server];
  // A server that is too busy to answer in time is not broken.
  if (failure == nullptr || (failure->kind == FailureKind::timeout && computes)) {
    record.failed_checks = 0;
    set_down(record, false, now);
    return fleet_.set_health(*source.server, asleep ? Health::asleep : Health::passing);
  }
  set_down(record, true, now);
  record.failed_checks = std::min(record.failed_checks + 1, checks_to_fail);
  const bool was_out = source.health != Health::unchecked && source.health != Health::passing;
  if (record.failed_checks == checks_to_fail || failure->kind == FailureKind::connect || was_out) {
    fleet_.set_health(*source.server, health_after(failure->kind), failure->text);
  }
}

void HealthRules::on_success(const std::shared_ptr<Server>& server, Time now) {
  server->last_output = now;
  if (!server->has_failures) return;
  const std::lock_guard lock(mutex_);
  Record& record = records_[server];
  record.failures = record.confirmed_failures = 0;
  record.wants_probe = false;
  server->has_failures = false;
  server->suspect_until = Time();
}

bool HealthRules::is_cleared(const Record& record, Time now) const {
  return record.probe_passed && now - *record.probe_ended < 2 * probe_interval;
}

void HealthRules::on_failure(const std::shared_ptr<Server>& server, const Failure& failure, ProbeKind like, Time sent,
                             Time now) {
  const std::lock_guard lock(mutex_);
  if (failure.kind == FailureKind::router) {
    own_failure_ = failure.text;
    own_failure_time_ = now;
    return;
  }
  Record& record = records_[server];
  if (failure.kind == FailureKind::connect) {
    set_down(record, true, now);
    return fleet_.set_health(*server, Health::unreachable, failure.text);
  }
  // A request that was lost in an outage may time out long after the server has returned from it.
  if (sent < record.returned) return;
  server->has_failures = true;
  if (failure.kind != FailureKind::rejected || !is_cleared(record, now)) server->suspect_until = now + suspect_for;
  record.probe_kind = like;
  record.failures = std::min(record.failures + 1, rejections_to_doubt_despite_probe);
  if (record.failures >= failures_to_probe && !std::exchange(record.wants_probe, true) && on_probe_due_)
    on_probe_due_();
}

void HealthRules::confirm(const std::shared_ptr<Server>& server, const SourceKey& source, const Failure& failure,
                          Time sent, Time now) {
  const std::lock_guard lock(mutex_);
  Record& record = records_[server];
  if (record.failures == 0 || record.ejected_until || sent < record.returned) return;
  record.confirmed_failures = std::min(record.confirmed_failures + 1, confirmed_failures_to_eject);
  const bool on_probation = record.ejections > 0 && now - record.returned < probation;
  if (record.confirmed_failures == confirmed_failures_to_eject || on_probation)
    eject(*server, record, source, failure, now);
}

void HealthRules::acquit(const std::shared_ptr<Server>& server) {
  const std::lock_guard lock(mutex_);
  Record& record = records_[server];
  if (record.confirmed_failures > 0) return;
  record.failures = std::min(record.failures, 1);
  server->suspect_until = Time();
}

bool HealthRules::doubts_rejection(const std::shared_ptr<Server>& server, Time now) {
  const std::lock_guard lock(mutex_);
  const Record& record = records_[server];
  if (record.ejected_until || record.confirmed_failures > 0) return true;
  return record.failures >= (is_cleared(record, now) ? rejections_to_doubt_despite_probe : rejections_to_doubt);
}

bool HealthRules::went_down_after(const std::shared_ptr<Server>& server, Time time) {
  const std::lock_guard lock(mutex_);
  // A check may notice the crash a moment before the request does.
  return std::ranges::any_of(records_[server].went_down,
                             [&](Time down) { return down > time - 1s && down < time + crash_window; });
}

void HealthRules::eject(Server& server, Record& record, const SourceKey& source, const Failure& failure, Time now) {
  if (!record.ejected_until) {
    const auto view = fleet_.view();
    const FleetPool* pool = view->pool(source.model, source.routing_group);
    if (pool == nullptr) return;
    const auto ejected =
        std::ranges::count_if(pool->by_server, [](const FleetSource* each) { return each->ejected_for.has_value(); });
    if (2 * static_cast<std::size_t>(ejected + 1) > pool->by_server.size()) return;
    if (now - record.returned >= probation) record.ejections = 0;
  }
  const Duration longest = failure.status == 429 ? max_overload_back_off : max_back_off;
  record.ejected_until = now + std::min(first_back_off * (1 << record.ejections), longest);
  record.ejections = std::min(record.ejections + 1, 8);
  fleet_.update(server, [&](ServerStatus& status) { status.ejected_for = failure; });
}

void HealthRules::set_stalled(Server& server, Record& record, bool stalled) {
  if (std::exchange(record.stalled, stalled) != stalled)
    fleet_.update(server, [&](ServerStatus& status) { status.stalled = stalled; });
}

bool HealthRules::is_probe_due(const FleetPool& pool, const FleetSource& source, const Record& record, Time now) const {
  if (record.ejected_until) return now >= *record.ejected_until && !source.unhealthy();
  // With no sibling to take its place, a server is never ejected, so a probe would change nothing.
  if (pool.by_server.size() < 2 || source.unhealthy()) return false;
  const Duration since_probe = record.probe_ended ? now - *record.probe_ended : Duration::max();
  if (record.wants_probe || record.stalled) return since_probe >= probe_interval;

  const Server& server = *source.server;
  if (server.requests == 0 || since_probe < long_quiet_time || now - server.last_output.load() < quiet_time)
    return false;
  const Time quiet_since = std::max(source.last_progress(), server.busy_since.load());
  return now - quiet_since >= (sibling_had_output(pool, server, quiet_since) ? quiet_time : long_quiet_time);
}

std::vector<Probe> HealthRules::due_probes(Time now) {
  const auto view = fleet_.view();
  const std::lock_guard lock(mutex_);
  std::erase_if(records_, [](const auto& entry) { return entry.first.expired(); });
  std::vector<Probe> probes;
  for (const auto& [name, group] : view->groups) {
    for (const auto& [model, pool] : group) {
      for (const FleetSource* source : pool->by_server) {
        Server& server = *source->server;
        Record& record = records_[source->server];
        if (record.probe_started) {
          const bool overdue = now - std::max(*record.probe_started, source->last_progress()) >= quiet_time;
          if (overdue || source->last_progress() > *record.probe_started) set_stalled(server, record, overdue);
        } else if (is_probe_due(*pool, *source, record, now)) {
          record.probe_started = now;
          record.wants_probe = false;
          probes.push_back({source->server, best_sibling(*pool, server), source->key(), record.probe_kind,
                            source->needs_partner() ? source->engine->health_path : ""});
        }
      }
    }
  }
  return probes;
}

void HealthRules::on_probe(const Probe& probe, const Failure* failure, bool control_failed, Time now) {
  const auto view = fleet_.view();
  const FleetPool* pool = view->pool(probe.source.model, probe.source.routing_group);
  Server& server = *probe.server;
  const std::lock_guard lock(mutex_);
  Record& record = records_[probe.server];
  const Time started = std::exchange(record.probe_started, std::nullopt).value_or(now);
  record.probe_ended = now;
  record.probe_passed = failure == nullptr;
  // An answer of any kind ends a stall, and so does output for another request.
  const bool silent = failure != nullptr && failure->kind == FailureKind::timeout && record.stalled;
  set_stalled(server, record, silent);
  if (failure != nullptr && failure->kind == FailureKind::router) return;

  const bool merely_busy = failure != nullptr && failure->kind == FailureKind::timeout && !silent;
  if (failure == nullptr || merely_busy || (control_failed && failure->kind == FailureKind::rejected)) {
    if (failure == nullptr && record.confirmed_failures == 0) server.suspect_until = Time();
    if (!record.ejected_until || started < *record.ejected_until) return;
    log::info("{} is back in service", server.name);
    record.ejected_until.reset();
    record.returned = now;
    record.failures = record.confirmed_failures = 0;
    return fleet_.update(server, [](ServerStatus& status) { status.ejected_for.reset(); });
  }
  // Where the siblings do no better, taking this one out would not help.
  const bool siblings_work = probe.needs_control(*failure)
                                 ? !control_failed
                                 : pool != nullptr && sibling_had_output(*pool, server, now - long_quiet_time);
  if (record.ejected_until || (siblings_work && (silent || record.failures > 0)))
    eject(server, record, probe.source, *failure, now);
}

std::string HealthRules::own_failure(Time now) const {
  const std::lock_guard lock(mutex_);
  return now - own_failure_time_ < 1min ? own_failure_ : "";
}

}  // namespace kvatlas
