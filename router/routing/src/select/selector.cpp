#include "routing/select/selector.hpp"

#include <algorithm>
#include <unordered_set>

#include "routing/select/traffic_trace.hpp"
#include "selector_state.hpp"

namespace kvatlas {
namespace {

using routing::Ending;
using routing::SelectorState;
using Lock = std::lock_guard<std::mutex>;

std::string trace_ids(const SelectorState& state, const Prompt& prompt, std::span<const Candidate> candidates,
                      const SelectOptions& options) {
  if (!state.options().trace || candidates.empty() || options.only_prefills) return {};
  return state.options().trace->prefix_ids(prompt, candidates.front().key->model);
}

/// The other policies, and an explanation, are about every candidate.
routing::Shortlist shortlist(SelectorState& state, std::span<const Candidate> candidates,
                             const SelectOptions& options) {
  routing::Shortlist list(candidates);
  if (state.options().policy == PolicyKind::standard && !options.explain) list.sample(state.next_seed());
  return list;
}

/// Ends a guard's request, unless it has ended, and empties the guard.
HitReport end_once(std::shared_ptr<SelectorState>& held, std::uint64_t number, Ending ending,
                   std::optional<Time> now = {}, const Usage& usage = {}) {
  const std::shared_ptr<SelectorState> state = std::move(held);
  if (!state) return {};
  const Lock lock(state->mutex);
  return state->end(number, ending, now, usage);
}

}  // namespace

Reservation& Reservation::operator=(Reservation&& other) noexcept {
  if (this != &other) {
    end_once(state_, number_, Ending::given_up);
    state_ = std::move(other.state_);
    number_ = other.number_;
  }
  return *this;
}

Reservation::~Reservation() { end_once(state_, number_, Ending::given_up); }

void Reservation::prefill_complete(Time now) {
  if (!state_) return;
  const Lock lock(state_->mutex);
  state_->prefill_complete(number_, now);
}

void Reservation::prefill_elsewhere() {
  if (!state_) return;
  const Lock lock(state_->mutex);
  state_->prefill_elsewhere(number_);
}

HitReport Reservation::finish(Time now, const Usage& usage) {
  return end_once(state_, number_, Ending::finished, now, usage);
}

void Reservation::cancel() { end_once(state_, number_, Ending::cancelled); }

Selector::Selector(const SelectorOptions& options) : state_(std::make_shared<SelectorState>(options)) {}

PolicyKind Selector::policy() const { return state_->options().policy; }

std::optional<Decision> Selector::select(const Prompt& prompt, std::span<const Candidate> candidates, Time now,
                                         const SelectOptions& options) {
  SelectOptions without_orders = options;
  without_orders.may_fetch = false;
  routing::Shortlist list = shortlist(*state_, candidates, options);
  const Lock lock(state_->mutex);
  std::optional<Decision> decision = state_->choose(prompt, list, now, without_orders);
  if (decision) decision->candidate = list.position_in_pool(decision->candidate);
  return decision;
}

std::optional<Routed> Selector::route(const Prompt& prompt, std::span<const Candidate> candidates, Time now,
                                      const SelectOptions& options) {
  std::string ids = trace_ids(*state_, prompt, candidates, options);
  routing::Shortlist list = shortlist(*state_, candidates, options);
  std::unique_lock lock(state_->mutex);
  std::optional<Decision> decision = state_->choose(prompt, list, now, options);
  if (!decision) return std::nullopt;
  if (decision->hold != Hold::none) return Routed{std::move(*decision)};
  const SelectorState::Booking booking = state_->book(*decision, std::move(ids));
  lock.unlock();
  booking.announce(*decision, prompt, list.candidates());
  decision->candidate = list.position_in_pool(decision->candidate);
  for (std::size_t& position : decision->runners_up) position = list.position_in_pool(position);
  return Routed{std::move(*decision), Reservation(state_, booking.number), booking.order.fetch};
}

std::optional<Decision> Selector::reserve(std::string_view id, const Prompt& prompt,
                                          std::span<const Candidate> candidates, Time now,
                                          const SelectOptions& options) {
  std::string ids = trace_ids(*state_, prompt, candidates, options);
  routing::Shortlist list = shortlist(*state_, candidates, options);
  std::unique_lock lock(state_->mutex);
  state_->check_new_id(id);
  std::optional<Decision> decision = state_->choose(prompt, list, now, options);
  if (!decision || decision->hold != Hold::none) return decision;
  const SelectorState::Booking booking = state_->book(*decision, std::move(ids));
  state_->keep(id, booking.number, now);
  lock.unlock();
  booking.announce(*decision, prompt, list.candidates());
  decision->candidate = list.position_in_pool(decision->candidate);
  return decision;
}

void Selector::take_fetch_reply(std::uint64_t id, const std::optional<FetchResult>& result, Time now) {
  const Lock lock(state_->mutex);
  state_->fetches_.take_reply(id, result, now);
}

std::shared_ptr<Fetch> Selector::copy(const Prompt& prompt, std::span<const Candidate> candidates, Time now) {
  std::unique_lock lock(state_->mutex);
  const routing::OrderToSend order = state_->book_copy(prompt, candidates, now);
  lock.unlock();
  order.send(prompt, candidates);
  return order.fetch;
}

std::vector<std::vector<LocalHash>> Selector::conversations(SourceId source, Time now) const {
  const Lock lock(state_->mutex);
  const auto found = state_->sources_.find(source);
  if (found == state_->sources_.end()) return {};
  return state_->history_.last_prompts(*found->second, now - state_->options().history_ttl);
}

std::vector<std::vector<LocalHash>> Selector::hot_prefixes(const PoolName& pool) const {
  const Lock lock(state_->mutex);
  const auto found = state_->pools_.find(pool);
  const auto stats = found == state_->pools_.end() ? nullptr : found->second.lock();
  if (!stats) return {};
  return state_->history_.shared_prefixes(*stats);
}

bool Selector::prefill_complete(std::string_view id, Time now) {
  const Lock lock(state_->mutex);
  const std::optional<std::uint64_t> number = state_->renew(id, now);
  if (number) state_->prefill_complete(*number, now);
  return number.has_value();
}

bool Selector::free(std::string_view id, Time now, const Usage& usage) {
  const Lock lock(state_->mutex);
  const std::optional<std::uint64_t> number = state_->release(id);
  if (number) state_->end(*number, Ending::finished, now, usage);
  return number.has_value();
}

void Selector::tick(Time now) {
  const Lock lock(state_->mutex);
  state_->expire(now);
  state_->traffic_.sample(now);
}

void Selector::keep_only(std::span<const SourceId> sources) {
  const Lock lock(state_->mutex);
  const std::unordered_set<SourceId> staying(sources.begin(), sources.end());
  for (auto entry = state_->sources_.begin(); entry != state_->sources_.end();) {
    entry->second->gone = !staying.contains(entry->first);
    entry = entry->second->gone ? state_->sources_.erase(entry) : std::next(entry);
  }
  std::erase_if(state_->pools_, [](const auto& entry) { return entry.second.expired(); });
}

Load Selector::load(SourceId source) const {
  const Lock lock(state_->mutex);
  const auto found = state_->sources_.find(source);
  return found == state_->sources_.end() ? state_->replica_load(source)
                                         : routing::operator+(found->second->own, found->second->replicas);
}

std::vector<SourceLoad> Selector::own_loads() const {
  const Lock lock(state_->mutex);
  std::vector<SourceLoad> loads;
  for (const auto& [id, source] : state_->sources_) {
    if (source->own.requests > 0) loads.push_back({id, source->own});
  }
  return loads;
}

void Selector::set_replica_loads(std::string_view replica, std::span<const SourceLoad> loads, Time now) {
  constexpr std::size_t max_replicas = 1024;
  const Lock lock(state_->mutex);
  if (state_->reports_.size() >= max_replicas && !state_->reports_.contains(replica)) return;
  auto& report = state_->reports_[std::string(replica)];
  state_->count_new_work(report, loads, now);
  state_->count_report(report, false);
  report = {now, {loads.begin(), loads.end()}};
  state_->count_report(report, true);
}

SelectorStatistics Selector::statistics() const {
  std::unique_lock lock(state_->mutex);
  SelectorStatistics statistics{.total = state_->traffic_.total(),
                                .models = state_->traffic_.models(),
                                .reservations = state_->open_.size(),
                                .expired_reservations = state_->expired_,
                                .history_bytes = state_->history_.size_bytes()};
  for (const auto& [id, source] : state_->sources_)
    statistics.sources.push_back({id, source->key, source->traffic, source->link.traffic()});
  lock.unlock();
  std::ranges::sort(statistics.sources, {}, &SourceTraffic::key);
  return statistics;
}

std::map<PoolName, PoolPressure> Selector::pressures(Time now) const {
  const Lock lock(state_->mutex);
  std::map<PoolName, PoolPressure> pressures;
  for (const auto& [name, known] : state_->pools_) {
    if (const auto pool = known.lock()) pressures.emplace(name, pool->throughput.pressure(now));
  }
  return pressures;
}

std::vector<RecentDecision> Selector::recent_decisions() const {
  const Lock lock(state_->mutex);
  return state_->traffic_.recent_decisions();
}

std::vector<TrafficSample> Selector::timeline() const {
  const Lock lock(state_->mutex);
  return state_->traffic_.timeline();
}

}  // namespace kvatlas
