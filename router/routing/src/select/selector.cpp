#include "routing/select/selector.hpp"

#include <algorithm>

#include "routing/select/traffic_trace.hpp"
#include "selector_state.hpp"

namespace kvatlas {
namespace {

using routing::Ending;
using routing::SelectorState;
using Lock = std::lock_guard<std::mutex>;

std::string trace_ids(const SelectorState& state, const Prompt& prompt, std::span<const Candidate> candidates) {
  if (!state.options().trace || candidates.empty()) return {};
  return state.options().trace->prefix_ids(prompt, candidates.front().key->model);
}

/// Ends a guard's request, unless it has ended, and empties the guard.
void end_once(std::shared_ptr<SelectorState>& held, std::uint64_t number, Ending ending, std::optional<Time> now = {},
              const Usage& usage = {}) {
  const std::shared_ptr<SelectorState> state = std::move(held);
  if (!state) return;
  const Lock lock(state->mutex);
  state->end(number, ending, now, usage);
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

void Reservation::finish(Time now, const Usage& usage) { end_once(state_, number_, Ending::finished, now, usage); }

void Reservation::cancel() { end_once(state_, number_, Ending::cancelled); }

Selector::Selector(const SelectorOptions& options) : state_(std::make_shared<SelectorState>(options)) {}

PolicyKind Selector::policy() const { return state_->options().policy; }

std::optional<Decision> Selector::select(const Prompt& prompt, std::span<const Candidate> candidates, Time now,
                                         const SelectOptions& options) {
  const Lock lock(state_->mutex);
  return state_->choose(prompt, candidates, now, options);
}

std::optional<Routed> Selector::route(const Prompt& prompt, std::span<const Candidate> candidates, Time now,
                                      const SelectOptions& options) {
  std::string ids = trace_ids(*state_, prompt, candidates);
  const Lock lock(state_->mutex);
  std::optional<Decision> decision = state_->choose(prompt, candidates, now, options);
  if (!decision) return std::nullopt;
  const std::uint64_t number = state_->book(*decision, std::move(ids));
  return Routed{std::move(*decision), Reservation(state_, number)};
}

std::optional<Decision> Selector::reserve(std::string_view id, const Prompt& prompt,
                                          std::span<const Candidate> candidates, Time now,
                                          const SelectOptions& options) {
  std::string ids = trace_ids(*state_, prompt, candidates);
  const Lock lock(state_->mutex);
  state_->check_new_id(id);
  std::optional<Decision> decision = state_->choose(prompt, candidates, now, options);
  if (decision) state_->keep(id, state_->book(*decision, std::move(ids)), now);
  return decision;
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
  state_->traffic().sample(now);
}

void Selector::keep_only(std::span<const SourceId> sources) {
  const Lock lock(state_->mutex);
  state_->keep_only(sources);
}

Load Selector::own_load(SourceId source) const {
  const Lock lock(state_->mutex);
  return state_->own_load(source);
}

Load Selector::load(SourceId source) const {
  const Lock lock(state_->mutex);
  return state_->load(source);
}

std::vector<SourceLoad> Selector::own_loads() const {
  const Lock lock(state_->mutex);
  return state_->own_loads();
}

void Selector::set_replica_loads(std::string_view replica, std::span<const SourceLoad> loads, Time now) {
  const Lock lock(state_->mutex);
  state_->set_replica_loads(replica, loads, now);
}

SelectorStatistics Selector::statistics() const {
  std::unique_lock lock(state_->mutex);
  SelectorStatistics statistics = state_->statistics();
  lock.unlock();
  std::ranges::sort(statistics.sources, {}, &SourceTraffic::key);
  return statistics;
}

std::vector<RecentDecision> Selector::recent_decisions() const {
  const Lock lock(state_->mutex);
  return state_->traffic().recent_decisions();
}

std::vector<TrafficSample> Selector::timeline() const {
  const Lock lock(state_->mutex);
  return state_->traffic().timeline();
}

}  // namespace kvatlas
