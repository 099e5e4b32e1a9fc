#include "misses.hpp"

#include <algorithm>

#include "events/prefix_digest.hpp"

namespace kvatlas::routing {
namespace {

/// Whether the source's events would have shown an eviction. Those of a partial source do, if it sends any.
bool reports_evictions(const SourceStats& source) {
  const SourceVitals& vitals = source.vitals;
  return source.in_sync() || (vitals.state == SyncState::partial && !vitals.silent && source.announced_blocks > 0);
}

/// Why the source that last served a node is not known to hold it any more.
MissCause cause_of_loss(History::Node& node) {
  const History::Visit* const last = node.last_visit();
  if (last == nullptr || last->source->gone) return MissCause::evicted;
  const SourceStats& source = *last->source;
  const bool heard_from_since = source.announced_blocks != last->announced_blocks || last->served < source.emptied;
  return reports_evictions(source) && heard_from_since ? MissCause::evicted : MissCause::out_of_sync;
}

std::string_view why_passed_over(const Candidate& holder, const Decision& decision) {
  if (!holder.eligible) return holder.ruled_out_because.empty() ? "ruled_out" : holder.ruled_out_because;
  return decision.reason == "rotation" || decision.reason == "cache_space" ? decision.reason : "busy";
}

}  // namespace

MissEvidence::MissEvidence(const DecisionInput& input, const Decision& decision)
    : prompt_tokens_(decision.prompt_tokens),
      predicted_(decision.cached_tokens),
      text_only_(input.prompt->text_only || decision.prompt_tokens == 0) {
  const CandidateState& winner = input.candidates[decision.candidate];
  if (text_only_ || winner.match->vitals.silent) {
    // The index was of no use, so there is no telling what it would have shown.
    rest_ = text_only_ ? MissCause::tokens_unavailable : MissCause::out_of_sync;
    expected_ = {decision.cached_tokens, rest_};
    return;
  }

  expected_ = {decision.cached_tokens - decision.fetched_tokens,
               reports_evictions(*winner.source) ? MissCause::evicted : MissCause::out_of_sync};
  const CandidateState& holder = *std::ranges::max_element(input.candidates, {}, &CandidateState::disk_tokens);
  elsewhere_ = {input.hit(holder), holder.match->vitals.silent ? MissCause::out_of_sync : MissCause::passed_over};
  const auto served =
      std::find_if(input.path.rbegin(), input.path.rend(), [](const History::Step& step) { return step.node->served; });
  if (served != input.path.rend()) seen_ = {input.hit(winner, input.tokens_of(*served)), cause_of_loss(*served->node)};

  if (elsewhere_.end > expected_.end) {
    holder_ = PassedOver{*holder.match->key, why_passed_over(*holder.match, decision), elsewhere_.end, holder.load};
  }
  const std::span<const LocalHash> hashes = input.prompt->hashes;
  const std::size_t blocks =
      std::max({expected_.end, elsewhere_.end, seen_.end}) / std::max(input.prompt->block_size, 1U);
  known_.blocks = static_cast<std::uint32_t>(std::min(blocks, hashes.size()));
  known_.digest = prefix_digest(hashes.first(known_.blocks));
}

HitReport MissEvidence::settle(const Usage& usage) const {
  const std::uint32_t length = usage.prompt_tokens.value_or(prompt_tokens_);
  const std::uint32_t cached = std::min(usage.cached_tokens.value_or(predicted_), length);
  Traffic traffic{.requests = 1, .text_requests = text_only_, .prompt_tokens = length, .cached_tokens = cached};
  if (!usage.cached_tokens) traffic.unreported_cached_tokens = cached;

  std::uint32_t start = cached;
  for (const Stretch& stretch : {expected_, elsewhere_, seen_, Stretch{length, rest_}}) {
    const std::uint32_t end = std::clamp(stretch.end, start, length);
    traffic.missed_tokens[static_cast<std::size_t>(stretch.cause)] += end - start;
    start = end;
  }

  if (usage.cached_tokens && !text_only_) {
    traffic.compared_requests = 1;
    traffic.exact_predictions = cached == predicted_;
    traffic.overpredicted_tokens = std::max(cached, predicted_) - cached;
    traffic.underpredicted_tokens = std::max(cached, predicted_) - predicted_;
  }

  HitReport report{.traffic = traffic};
  if (cached < elsewhere_.end) report.passed_over = holder_;
  if (known_.blocks > 0 && cached < std::max({expected_.end, elsewhere_.end, seen_.end})) report.known_prefix = known_;
  return report;
}

}  // namespace kvatlas::routing
