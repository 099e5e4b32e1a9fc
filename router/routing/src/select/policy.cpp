#include "policy.hpp"

#include <algorithm>

namespace kvatlas::routing {
namespace {

void add_round_robin_costs(const DecisionInput& input, CostTable& costs) {
  const std::size_t count = input.eligible.size();
  const auto had_turn = static_cast<std::size_t>(std::ranges::count_if(input.eligible, [&](std::size_t position) {
    return input.candidates[position].match->id <= input.pool->last_in_rotation;
  }));
  for (std::size_t rank = 0; rank < count; ++rank) {
    const auto turns_away = static_cast<double>((rank + count - had_turn) % count);
    costs.add(input.eligible[rank], turns_away, {{"turns_away", turns_away}});
  }
  input.pool->last_in_rotation = input.candidates[costs.winner()].match->id;
}

void add_least_loaded_costs(const DecisionInput& input, CostTable& costs) {
  for (const std::size_t position : input.eligible) {
    const auto requests = static_cast<double>(input.candidates[position].load.requests);
    costs.add(position, requests, {{"active_requests", requests}});
  }
}

/// NVIDIA Dynamo's selector with its default settings.
void add_dynamo_costs(const DecisionInput& input, CostTable& costs) {
  constexpr double host_weight = 0.75;
  constexpr double disk_weight = 0.25;
  const std::uint32_t length = input.prompt->length;
  for (const std::size_t position : input.eligible) {
    const CandidateState& at = input.candidates[position];
    const std::uint32_t block_size = input.block_size(at);
    const double raw = static_cast<double>(at.load.prefill_tokens + length) / block_size;
    const double credit = (at.device_tokens + host_weight * (at.host_tokens - at.device_tokens) +
                           disk_weight * (at.disk_tokens - at.host_tokens)) /
                          block_size;
    const std::uint64_t decode_blocks = at.load.decode_blocks + (length - at.in_use_tokens) / block_size;
    const auto decode = static_cast<double>(decode_blocks);
    costs.add(position, std::max(0.0, raw - credit) + decode,
              {{"raw_prefill_blocks", raw}, {"overlap_credit_blocks", credit}, {"potential_decode_blocks", decode}});
  }
}

/// LMetric (arXiv 2603.15202).
void add_lmetric_costs(const DecisionInput& input, CostTable& costs) {
  for (const std::size_t position : input.eligible) {
    const CandidateState& at = input.candidates[position];
    const auto queued = static_cast<double>(at.load.prefill_tokens);
    const double uncached = input.prompt->length - input.hit(at);
    const auto requests = static_cast<double>(at.load.requests);
    costs.add(position, (queued + uncached) * (requests + 1),
              {{"queued_prefill_tokens", queued}, {"uncached_tokens", uncached}, {"active_requests", requests}});
  }
}

std::string_view reason_for(PolicyKind policy, const DecisionInput& input, const Decision& decision) {
  if (input.eligible.size() == 1) return "only_candidate";
  if (policy == PolicyKind::round_robin) return "rotation";
  const CandidateState& winner = input.candidates[decision.candidate];
  bool beats_a_prefix = false;
  bool beats_a_load = false;
  bool passes_an_idler_holder = false;
  for (const std::size_t position : input.eligible) {
    const CandidateState& other = input.candidates[position];
    const bool busier =
        other.load.requests > winner.load.requests || other.load.prefill_tokens > winner.load.prefill_tokens;
    beats_a_prefix |= other.disk_tokens < winner.disk_tokens || other.device_tokens < winner.device_tokens;
    beats_a_load |= busier;
    passes_an_idler_holder |= !busier && other.disk_tokens > winner.disk_tokens;
  }
  const bool longest = decision.cached_tokens == decision.best_cached_tokens;
  if (policy != PolicyKind::least_loaded && longest && beats_a_prefix) return "longest_prefix";
  const bool for_space = policy == PolicyKind::standard && (!beats_a_load || passes_an_idler_holder);
  return for_space ? "cache_space" : "lighter_load";
}

}  // namespace

void CostTable::add(std::size_t position, double cost, std::initializer_list<CostTerm> terms) {
  if (ties_ == 0 || cost < lowest_) {
    lowest_ = cost;
    ties_ = 0;
  }
  if (cost == lowest_ && (++ties_ == 1 || random_() % ties_ == 0)) winner_ = position;
  if (options_.runners_up > 0) ranking_.emplace_back(cost, position);
  if (!options_.explain) return;
  const CandidateState& candidate = input_.candidates[position];
  costs_.push_back({position, cost, terms, candidate.load, input_.hit(candidate)});
}

std::vector<std::size_t> CostTable::take_runners_up() {
  std::erase(ranking_, std::pair(lowest_, winner_));
  std::vector<std::size_t> positions(std::min(options_.runners_up, ranking_.size()));
  std::ranges::partial_sort(ranking_, ranking_.begin() + std::ssize(positions));
  for (std::size_t i = 0; i < positions.size(); ++i) positions[i] = ranking_[i].second;
  return positions;
}

Decision decide(PolicyKind policy, const DecisionInput& input, std::mt19937_64& random, const SelectOptions& options) {
  CostTable costs(input, random, options);
  switch (policy) {
    case PolicyKind::standard:
      add_default_costs(input, costs);
      break;
    case PolicyKind::round_robin:
      add_round_robin_costs(input, costs);
      break;
    case PolicyKind::least_loaded:
      add_least_loaded_costs(input, costs);
      break;
    case PolicyKind::dynamo:
      add_dynamo_costs(input, costs);
      break;
    case PolicyKind::lmetric:
      add_lmetric_costs(input, costs);
      break;
  }

  const CandidateState& winner = input.candidates[costs.winner()];
  Decision decision{.candidate = costs.winner(),
                    .prompt_tokens = input.prompt->length,
                    .cached_tokens = input.hit(winner),
                    .costs = costs.take_costs(),
                    .runners_up = costs.take_runners_up()};
  decision.provisional_tokens = decision.cached_tokens - input.hit(winner, winner.match->disk_tokens);
  for (const std::size_t position : input.eligible) {
    decision.best_cached_tokens = std::max(decision.best_cached_tokens, input.hit(input.candidates[position]));
  }
  decision.reason = reason_for(policy, input, decision);

  // A link that has been too slow is tried again only for a moment, so little of that fetch is expected to arrive.
  if (winner.fetch && winner.fetch->cost < winner.fetch->tokens) decision.fetched_tokens = winner.fetch->tokens;
  decision.cached_tokens += decision.fetched_tokens;
  decision.best_cached_tokens = std::max(decision.best_cached_tokens, decision.cached_tokens);
  decision.effective_prefill_tokens = decision.prompt_tokens - decision.cached_tokens;
  return decision;
}

}  // namespace kvatlas::routing
