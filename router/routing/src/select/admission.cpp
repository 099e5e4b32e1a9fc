#include "admission.hpp"

#include <algorithm>

namespace kvatlas::routing {
namespace {

std::uint32_t best_hit(const DecisionInput& input) {
  std::uint32_t best = 0;
  for (const std::size_t position : input.eligible) best = std::max(best, input.hit(input.candidates[position]));
  return best;
}

/// 0 while an earlier request through the node is still running.
double idle_s(History::Node& node, Time arrived) {
  const History::Visit* const last = node.active > 0 ? nullptr : node.last_visit();
  return last == nullptr || !last->served ? 0 : std::max(to_seconds(arrived - *last->served), 0.0);
}

double running_tokens(const DecisionInput& input) {
  double blocks = 0;
  for (const CandidateState& at : input.candidates)
    blocks += at.match->in_service ? at.match->weight * static_cast<double>(at.load.decode_blocks) : 0;
  return blocks * input.prompt->block_size;
}

/// A turn that adds no more than the usual one does is not worth holding, whatever it continues.
bool is_cold(const Turn& turn, const ThroughputModel& model) {
  return turn.uncached > std::max(turn.cached / 2, model.usual_fresh_tokens());
}

bool should_wait_for_caches(const DecisionInput& input, const Turn& turn, const Patience& patience) {
  ThroughputModel& model = input.pool->throughput;
  if (input.has_roles || !model.holding_pays() || !is_cold(turn, model)) return false;
  return patience.is_behind_cold_turns ||
         model.lacks_room_for(turn.uncached, running_tokens(input), patience.used, input.now);
}

Hold apply_cap(DecisionInput& input, const Turn& turn, const Patience& patience, std::uint64_t cap) {
  const auto requests_of = [&](std::size_t position) { return input.candidates[position].load.requests; };
  const auto is_full = [&](std::size_t position) { return requests_of(position) >= cap; };
  if (patience.is_behind_others || std::ranges::all_of(input.eligible, is_full)) return Hold::all_workers_full;

  // If every place that came free went to the oldest request, a busy pool would lose all its hits.
  const double least_hit = best_hit(input) - turn.cached / 2;
  const auto is_worth_going_to = [&](std::size_t position) {
    return !is_full(position) &&
           (input.hit(input.candidates[position]) >= least_hit || 2 * requests_of(position) < cap);
  };
  const bool is_warm = turn.cached >= turn.uncached;
  if (is_warm && !patience.is_spent() && std::ranges::none_of(input.eligible, is_worth_going_to))
    return Hold::own_worker_full;

  std::erase_if(input.eligible, is_full);
  return Hold::none;
}

}  // namespace

Turn turn_of(const DecisionInput& input, Time arrived) {
  const auto is_shared = [&](const History::Step& step) { return step.node->is_widely_shared(*input.pool); };
  const auto last_shared = std::find_if(input.path.rbegin(), input.path.rend(), is_shared);
  const std::uint32_t length = input.prompt->length;
  const std::uint32_t hit = best_hit(input);
  const std::uint32_t known =
      std::min(std::max(hit, input.path.empty() ? 0 : input.tokens_of(input.path.back())), length);
  const std::uint32_t shared = last_shared == input.path.rend() ? 0 : std::min(input.tokens_of(*last_shared), hit);

  Turn turn{.returning = static_cast<double>(known - shared),
            .fresh = static_cast<double>(length - known),
            .uncached = static_cast<double>(length - hit),
            .cached = static_cast<double>(hit - shared)};
  if (!input.path.empty()) turn.pause_s = idle_s(*input.path.back().node, arrived);
  return turn;
}

Resources resources_of(const DecisionInput& input) {
  Resources resources;
  double sized_workers = 0;
  for (const CandidateState& at : input.candidates) {
    if (!at.match->in_service) continue;
    resources.workers += at.match->weight;
    const std::uint64_t tokens = at.source->known_cache_tokens();
    sized_workers += tokens > 0 ? at.match->weight : 0;
    resources.cache_tokens += at.match->weight * static_cast<double>(tokens);
  }
  // A cache that has yet to reveal its size is taken to be like the others.
  if (sized_workers > 0) resources.cache_tokens *= resources.workers / sized_workers;
  const double rate = input.pool->prefill_rate();
  resources.prefill_rate = resources.workers * (rate > 0 ? rate : input.pool->fastest_prefill_rate);
  return resources;
}

Hold admit(DecisionInput& input, const Turn& turn, const Patience& patience, const SelectorOptions& options) {
  // The question comes first, so that status can show an overcommitted pool even if nothing is held.
  if (should_wait_for_caches(input, turn, patience) && !patience.is_spent() && options.holds_for_caches &&
      options.policy == PolicyKind::standard) {
    return Hold::caches;
  }
  return options.max_worker_requests > 0 ? apply_cap(input, turn, patience, options.max_worker_requests) : Hold::none;
}

}  // namespace kvatlas::routing
