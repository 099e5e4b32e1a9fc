#include "routing/select/selector.hpp"

#include <algorithm>

#include "ledger.hpp"
#include "routing/select/traffic_trace.hpp"

namespace kvatlas {
namespace {

using routing::Ending;
using routing::Ledger;
using Lock = std::lock_guard<std::mutex>;

std::vector<std::uint64_t> trace_hashes(const Ledger& ledger, const Prompt& prompt,
                                        std::span<const Candidate> candidates) {
  if (!ledger.options().trace || candidates.empty()) return {};
  return TrafficTrace::prefix_hashes(prompt, candidates.front().key->model);
}

/// Ends a guard's request, unless it has ended, and empties the guard.
void end_once(std::shared_ptr<Ledger>& held, std::uint64_t ticket, Ending ending, std::optional<Time> now = {},
              const Usage& usage = {}) {
  const std::shared_ptr<Ledger> ledger = std::move(held);
  if (!ledger) return;
  const Lock lock(ledger->mutex);
  ledger->end(ticket, ending, now, usage);
}

}  // namespace

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  if (this != &other) {
    end_once(ledger_, ticket_, Ending::given_up);
    ledger_ = std::move(other.ledger_);
    ticket_ = other.ticket_;
  }
  return *this;
}

Reservation::~Reservation() { end_once(ledger_, ticket_, Ending::given_up); }

void Reservation::prefill_complete(Time now) {
  if (!ledger_) return;
  const Lock lock(ledger_->mutex);
  ledger_->prefill_complete(ticket_, now);
}

void Reservation::finish(Time now, const Usage& usage) { end_once(ledger_, ticket_, Ending::finished, now, usage); }

void Reservation::cancel() { end_once(ledger_, ticket_, Ending::cancelled); }

Selector::Selector(const SelectorOptions& options) : ledger_(std::make_shared<Ledger>(options)) {}

PolicyKind Selector::policy() const { return ledger_->options().policy; }

std::optional<Decision> Selector::select(const Prompt& prompt, std::span<const Candidate> candidates, Time now,
                                         const SelectOptions& options) {
  const Lock lock(ledger_->mutex);
  return ledger_->choose(prompt, candidates, now, options);
}

std::optional<Routed> Selector::route(const Prompt& prompt, std::span<const Candidate> candidates, Time now,
                                      const SelectOptions& options) {
  std::vector<std::uint64_t> hashes = trace_hashes(*ledger_, prompt, candidates);
  const Lock lock(ledger_->mutex);
  std::optional<Decision> decision = ledger_->choose(prompt, candidates, now, options);
  if (!decision) return std::nullopt;
  const std::uint64_t ticket = ledger_->book(*decision, std::move(hashes));
  return Routed{std::move(*decision), Reservation(ledger_, ticket)};
}

std::optional<Decision> Selector::reserve(std::string_view id, const Prompt& prompt,
                                          std::span<const Candidate> candidates, Time now,
                                          const SelectOptions& options) {
  std::vector<std::uint64_t> hashes = trace_hashes(*ledger_, prompt, candidates);
  const Lock lock(ledger_->mutex);
  ledger_->check_new_id(id);
  std::optional<Decision> decision = ledger_->choose(prompt, candidates, now, options);
  if (decision) ledger_->keep(id, ledger_->book(*decision, std::move(hashes)), now);
  return decision;
}

bool Selector::prefill_complete(std::string_view id, Time now) {
  const Lock lock(ledger_->mutex);
  const std::optional<std::uint64_t> ticket = ledger_->renew(id, now);
  if (ticket) ledger_->prefill_complete(*ticket, now);
  return ticket.has_value();
}

bool Selector::free(std::string_view id, Time now, const Usage& usage) {
  const Lock lock(ledger_->mutex);
  const std::optional<std::uint64_t> ticket = ledger_->release(id);
  if (ticket) ledger_->end(*ticket, Ending::finished, now, usage);
  return ticket.has_value();
}

void Selector::tick(Time now) {
  const Lock lock(ledger_->mutex);
  ledger_->expire(now);
  ledger_->scoreboard().sample(now);
}

void Selector::keep_only(std::span<const SourceId> sources) {
  const Lock lock(ledger_->mutex);
  ledger_->keep_only(sources);
}

Load Selector::own_load(SourceId source) const {
  const Lock lock(ledger_->mutex);
  return ledger_->own_load(source);
}

Load Selector::load(SourceId source) const {
  const Lock lock(ledger_->mutex);
  return ledger_->load(source);
}

std::vector<SourceLoad> Selector::own_loads() const {
  const Lock lock(ledger_->mutex);
  return ledger_->own_loads();
}

void Selector::set_replica_loads(std::string_view replica, std::span<const SourceLoad> loads, Time now) {
  const Lock lock(ledger_->mutex);
  ledger_->set_replica_loads(replica, loads, now);
}

SelectorStatistics Selector::statistics() const {
  std::unique_lock lock(ledger_->mutex);
  SelectorStatistics statistics = ledger_->statistics();
  lock.unlock();
  std::ranges::sort(statistics.sources, {}, &SourceTraffic::key);
  return statistics;
}

std::vector<RecentDecision> Selector::recent_decisions() const {
  const Lock lock(ledger_->mutex);
  return ledger_->scoreboard().recent_decisions();
}

std::vector<TrafficSample> Selector::timeline() const {
  const Lock lock(ledger_->mutex);
  return ledger_->scoreboard().timeline();
}

}  // namespace kvatlas
