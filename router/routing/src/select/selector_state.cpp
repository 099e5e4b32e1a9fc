#include "selector_state.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "admission.hpp"
#include "events/block_hashing.hpp"
#include "events/mix.hpp"
#include "fetch_offers.hpp"
#include "policy.hpp"
#include "routing/select/traffic_trace.hpp"

namespace kvatlas::routing {

SelectorState::SelectorState(const SelectorOptions& options)
    : options_(options), random_(options.seed), history_(options.max_history_bytes), fetches_(mix(options.seed)) {}

SourceStats& SelectorState::stats_of(const Candidate& candidate, Time now) {
  std::shared_ptr<SourceStats>& source = sources_[candidate.id];
  if (source) return *source;
  std::weak_ptr<PoolStats>& known = pools_[{candidate.key->model, candidate.key->routing_group}];
  std::shared_ptr<PoolStats> pool = known.lock();
  if (!pool) known = pool = std::make_shared<PoolStats>(PoolStats{.salt = random_()});
  source = std::make_shared<SourceStats>(
      SourceStats{.id = candidate.id, .key = *candidate.key, .pool = pool, .replicas = replica_load(candidate.id)});
  if (pool->at_work()) source->joined = now;
  return *source;
}

void SelectorState::gather(const Prompt& prompt, std::span<const Candidate> candidates, Time now) {
  input_.has_roles = false;
  input_.candidates.clear();
  input_.eligible.clear();
  input_sources_.clear();
  for (const Candidate& candidate : candidates) {
    SourceStats& source = stats_of(candidate, now);
    input_.has_roles |= candidate.role != Role::both;
    source.weight = candidate.weight;
    source.position = input_sources_.size();
    if (candidate.eligible) {
      input_.eligible.push_back(source.position);
    } else if (source.joined && source.written_tokens == 0) {
      // Its warm-up starts when it is ready for requests.
      source.joined = now;
    }
    input_sources_.push_back(&source);
    input_.candidates.push_back({&candidate, &source, source.own + source.replicas, candidate.device_tokens,
                                 candidate.host_tokens, candidate.disk_tokens});
  }
  observe_vitals(candidates, input_sources_, now);
  input_.prompt = &prompt;
  input_.pool = input_sources_.front()->pool.get();
  input_.now = now;
}

void SelectorState::add_recent_holders(Shortlist& list) {
  std::size_t room = Shortlist::max_from_history;
  for (auto step = input_.path.rbegin(); step != input_.path.rend() && room > 0; ++step) {
    const std::vector<History::Visit>& visits = step->node->visits;
    const std::size_t first = random_();
    const std::size_t count = std::min(room, visits.size());
    for (std::size_t taken = 0; taken < count; ++taken)
      list.add(visits[(first % visits.size() + taken) % visits.size()].id);
    room -= count;
  }
}

std::optional<Decision> SelectorState::choose(const Prompt& prompt, Shortlist& list, Time now,
                                              const SelectOptions& options) {
  if (std::ranges::none_of(list.candidates(), &Candidate::eligible)) return std::nullopt;
  // A source that is first seen in a later sample would be taken for a newcomer.
  if (!sources_.contains(list.pool().back().id)) list.take_whole_pool();
  PoolStats& pool = *stats_of(list.candidates().front(), now).pool;
  if (!prompt.tokens.empty() && !prompt.block_size_is_guess) early_prompts_.rehash(pool, prompt.block_size, history_);
  history_.find(prompt, pool, input_.path);
  if (list.is_sample()) add_recent_holders(list);
  gather(prompt, list.candidates(), now);
  ++decisions_;
  for (SourceStats* source : input_sources_) source->decision = decisions_;
  input_.find_visits(decisions_);
  const Duration waited = options.patience ? options.patience->waited : Duration::zero();
  input_.find_due_prefixes(options_);
  // A request that waits asks many times, but is only one piece of evidence.
  if (waited == Duration::zero()) input_.note_agreement();
  input_.add_history(options_);

  arrived_ = now - waited;
  turn_ = turn_of(input_, arrived_);
  if (const Hold hold = options.patience ? admit(input_, turn_, *options.patience, options_) : Hold::none;
      hold != Hold::none) {
    return Decision{.hold = hold};
  }
  input_.pass_over_suspects();
  if (options.may_fetch) add_fetch_offers(input_, Purpose::request);
  Decision decision = decide(options_.policy, input_, random_, options);
  traffic_.decided(decisions_, input_, decision, options.request_id);
  return decision;
}

SelectorState::Booking SelectorState::book(const Decision& decision, std::string trace_ids) {
  const Candidate& winner = *input_.candidates[decision.candidate].match;
  const std::shared_ptr<SourceStats>& source = sources_.at(input_sources_[decision.candidate]->id);
  const MissEvidence evidence(input_, decision);
  const PromptReporter reporter(winner, *input_.prompt, mix(options_.seed) + decisions_);
  if (input_.prompt->block_size_is_guess && winner.source->feed() != FeedKind::none) {
    early_prompts_.keep(*input_.prompt, source, input_.now);
  }
  observe_dispatch(input_sources_, *source, decision, input_.now);
  ThroughputModel& throughput = input_.pool->throughput;
  if (!input_.has_roles) throughput.add_turn(turn_, decision.effective_prefill_tokens, input_.now);
  if (throughput.is_due()) throughput.review(resources_of(input_));
  const bool fetches = input_.candidates[decision.candidate].fetch.has_value();
  ++source->own.requests;
  source->own.prefill_tokens += decision.effective_prefill_tokens;
  open_.emplace(decisions_, OpenReservation{.source = source,
                                            .last_node = history_.begin(*input_.prompt, input_.path, source),
                                            .evidence = evidence,
                                            .arrived = arrived_,
                                            .started = input_.now,
                                            .prefill_tokens = decision.effective_prefill_tokens,
                                            .prompt_tokens = decision.prompt_tokens,
                                            .turn = turn_,
                                            .is_untimed = fetches || source->replicas.prefill_tokens > 0,
                                            .is_whole_turn = !input_.has_roles,
                                            .trace_ids = std::move(trace_ids),
                                            .reporter = reporter});
  return {decisions_, reporter, fetches ? book_fetch(decision.candidate) : OrderToSend{}};
}

OrderToSend SelectorState::book_fetch(std::size_t position) {
  const auto stats_at = [&](std::size_t candidate) { return sources_.at(input_sources_[candidate]->id); };
  return fetches_.open(input_, position, stats_at(position), stats_at(input_.candidates[position].fetch->lender));
}

OrderToSend SelectorState::book_copy(const Prompt& prompt, std::span<const Candidate> candidates, Time now) {
  if (candidates.empty()) return {};
  gather(prompt, candidates, now);
  add_fetch_offers(input_, Purpose::copy);

  // The copy goes where most of it is already. Among equals, a hash of the first missing block decides, which spreads
  // the conversations evenly, and has replicas agree.
  const auto claim = [&](std::size_t position) {
    const CandidateState& at = input_.candidates[position];
    const auto missing = static_cast<std::uint64_t>(prompt.hashes[input_.hit(at) / prompt.block_size]);
    return std::tuple(at.fetch.has_value(), input_.hit(at),
                      hash_bytes(at.match->key->worker, missing + at.match->key->dp_rank));
  };
  const auto best = std::ranges::max_element(input_.eligible, {}, claim);
  if (best == input_.eligible.end() || !input_.candidates[*best].fetch) return {};
  const auto has_all = [&](std::size_t position) {
    return input_.hit(input_.candidates[position]) >= input_.candidates[*best].fetch->hit;
  };
  if (std::ranges::any_of(input_.eligible, has_all)) return {};
  OrderToSend order = book_fetch(*best);
  order.is_awaited = false;
  return order;
}

void SelectorState::prefill_elsewhere(std::uint64_t number) {
  OpenReservation& request = open_.at(number);
  request.source->own.prefill_tokens -= std::exchange(request.prefill_tokens, 0);
  request.is_untimed = request.is_prefilled_elsewhere = true;
}

void SelectorState::prefill_complete(std::uint64_t number, Time now) {
  OpenReservation& request = open_.at(number);
  if (request.first_token) return;
  request.first_token = now;
  request.source->own.prefill_tokens -= request.prefill_tokens;
  history_.end_prefill(request.last_node, *request.source, now);
  if (!request.is_untimed) time_prefill(*request.source, request.prefill_tokens, request.started, now);
  request.source->head_since = now;
}

HitReport SelectorState::end(std::uint64_t number, Ending ending, std::optional<Time> now, const Usage& usage) {
  const auto entry = open_.extract(number);
  OpenReservation& request = entry.mapped();
  SourceStats& source = *request.source;
  const std::optional<Time> served =
      ending == Ending::cancelled ? std::nullopt : std::optional(now.value_or(input_.now));
  if (!request.first_token) {
    source.own.prefill_tokens -= request.prefill_tokens;
    history_.end_prefill(request.last_node, source, served);
  } else if (ending == Ending::finished && source.role != Role::prefill) {
    source.pool->decode_s.add(std::chrono::duration<double>(*served - *request.first_token).count());
  }
  history_.end(request.last_node, source, served);
  --source.own.requests;
  // A decode worker reports the hit of its prefill worker.
  request.reporter.ended(ending == Ending::finished || request.first_token,
                         request.is_prefilled_elsewhere ? std::nullopt : usage.cached_tokens);
  if (ending == Ending::cancelled) {
    if (request.is_whole_turn)
      source.pool->throughput.withdraw_turn(request.turn, request.prefill_tokens, request.started, input_.now);
    return {};
  }
  HitReport hit = request.evidence.settle(usage);

  if (request.is_prefilled_elsewhere) {
    ++source.traffic.requests;
  } else {
    if (ending == Ending::finished && request.is_whole_turn) learn_from_reply(request, usage, *served);
    traffic_.count(source, hit.traffic);
    if (usage.cached_tokens) traffic_.reported(number, *usage.cached_tokens);
  }
  if (!request.trace_ids.empty()) {
    options_.trace->add(request.arrived, now, request.prompt_tokens, hit.traffic.cached_tokens, usage,
                        request.trace_ids);
  }
  return hit;
}

void SelectorState::learn_from_reply(const OpenReservation& request, const Usage& usage, Time now) {
  double computed = request.prefill_tokens;
  if (usage.cached_tokens) {
    // The length of a prompt without tokens was a guess, so the engine's figures count only as a share.
    const double length = std::max(usage.prompt_tokens.value_or(request.prompt_tokens), 1U);
    computed = request.prompt_tokens * std::max(1 - *usage.cached_tokens / length, 0.0);
  }
  PoolStats& pool = *request.source->pool;
  pool.bound_prefill_rate(computed, request.first_token.value_or(now) - request.started);
  const double surprise = std::max(computed - request.prefill_tokens, 0.0);
  const Duration took = now - request.first_token.value_or(request.started);
  pool.throughput.add_reply(request.turn.returning + request.turn.fresh, surprise, took, now);
}

void SelectorState::check_new_id(std::string_view id) const {
  if (named_by_id_.contains(id)) {
    throw DuplicateReservation(fmt::format("the reservation \"{}\" exists; free it or choose another id", id));
  }
  if (named_.size() >= options_.max_reservations) {
    throw TooManyReservations(
        fmt::format("{} reservations are held, which is the limit; free each when its request ends", named_.size()));
  }
}

void SelectorState::keep(std::string_view id, std::uint64_t number, Time now) {
  const auto kept = named_.insert(named_.end(), {std::string(id), number, now + options_.reservation_ttl});
  named_by_id_.emplace(kept->id, kept);
}

std::optional<std::uint64_t> SelectorState::renew(std::string_view id, Time now) {
  const auto found = named_by_id_.find(id);
  if (found == named_by_id_.end()) return std::nullopt;
  found->second->deadline = now + options_.reservation_ttl;
  named_.splice(named_.end(), named_, found->second);
  return found->second->number;
}

std::optional<std::uint64_t> SelectorState::release(std::string_view id) {
  const auto entry = named_by_id_.extract(id);
  if (!entry) return std::nullopt;
  const std::uint64_t number = entry.mapped()->number;
  named_.erase(entry.mapped());
  return number;
}

void SelectorState::expire(Time now) {
  fetches_.expire(now);
  while (!named_.empty() && named_.front().deadline <= now) {
    const Time last_heard = named_.front().deadline - options_.reservation_ttl;
    end(*release(named_.front().id), Ending::given_up, last_heard, {});
    ++expired_;
  }
  std::erase_if(reports_, [&](const auto& entry) {
    const bool old = now - entry.second.time >= options_.replica_ttl;
    if (old) count_report(entry.second, false);
    return old;
  });
}

void SelectorState::count_report(const ReplicaLoads& report, bool add) {
  const auto change = [add](std::uint64_t& sum, std::uint64_t part) { sum = add ? sum + part : sum - part; };
  for (const auto& [id, load] : report.loads) {
    Load& sum = replica_loads_[id];
    change(sum.requests, load.requests);
    change(sum.prefill_tokens, load.prefill_tokens);
    change(sum.decode_blocks, load.decode_blocks);
    if (const auto source = sources_.find(id); source != sources_.end()) source->second->replicas = sum;
    if (sum == Load{}) replica_loads_.erase(id);
  }
}

/// Replicas report each change within milliseconds, so the growth of their prefill loads shows nearly all they send.
void SelectorState::count_new_work(const ReplicaLoads& before, std::span<const SourceLoad> loads, Time now) {
  std::unordered_map<SourceId, std::uint64_t> earlier_tokens;
  for (const auto& [id, load] : before.loads) earlier_tokens[id] = load.prefill_tokens;
  for (const auto& [id, load] : loads) {
    const auto source = sources_.find(id);
    if (source == sources_.end() || load.prefill_tokens <= earlier_tokens[id]) continue;
    const auto added = static_cast<double>(load.prefill_tokens - earlier_tokens[id]);
    source->second->pool->throughput.add_other_replicas_work(added, now);
  }
}

Load SelectorState::replica_load(SourceId source) const {
  const auto found = replica_loads_.find(source);
  return found == replica_loads_.end() ? Load{} : found->second;
}

}  // namespace kvatlas::routing
