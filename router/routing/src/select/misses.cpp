#include "misses.hpp"

#include <algorithm>

namespace kvatlas::routing {
namespace {

/// Whether the source's events would have shown an eviction. Those of a partial source do, if it sends any.
bool reports_evictions(const Account& account) {
  const SourceVitals& vitals = account.vitals;
  return account.in_sync() || (vitals.state == SyncState::partial && !vitals.silent && account.announced_blocks > 0);
}

/// Why the source that last served a node is not known to hold it any more.
MissCause cause_of_loss(const History::Node& node) {
  const auto last = std::ranges::max_element(node.visits, {}, &History::Visit::served);
  if (last == node.visits.end() || last->account->gone) return MissCause::evicted;
  const Account& account = *last->account;
  const bool heard_from_since = account.announced_blocks != last->announced_blocks || last->served < account.emptied;
  return reports_evictions(account) && heard_from_since ? MissCause::evicted : MissCause::out_of_sync;
}

}  // namespace

MissEvidence::MissEvidence(const Survey& survey, const Decision& decision)
    : prompt_tokens_(decision.prompt_tokens), text_only_(survey.prompt->text_only || decision.prompt_tokens == 0) {
  const Standing& winner = survey.standings[decision.candidate];
  if (text_only_ || winner.candidate->vitals.silent) {
    // The index was of no use, so there is no telling what it would have shown.
    rest_ = text_only_ ? MissCause::tokens_unavailable : MissCause::out_of_sync;
    expected_ = {decision.cached_tokens, rest_};
    return;
  }

  expected_ = {decision.cached_tokens,
               reports_evictions(*winner.account) ? MissCause::evicted : MissCause::out_of_sync};
  const Standing& holder = *std::ranges::max_element(survey.standings, {}, &Standing::disk_tokens);
  elsewhere_ = {survey.hit(holder), holder.candidate->vitals.silent ? MissCause::out_of_sync : MissCause::passed_over};
  const auto served = std::find_if(survey.path.rbegin(), survey.path.rend(),
                                   [](const History::Step& step) { return step.node->served; });
  if (served != survey.path.rend())
    seen_ = {survey.hit(winner, survey.tokens_of(*served)), cause_of_loss(*served->node)};
}

Traffic MissEvidence::settle(const Usage& usage) const {
  const std::uint32_t length = usage.prompt_tokens.value_or(prompt_tokens_);
  const std::uint32_t cached = std::min(usage.cached_tokens.value_or(expected_.end), length);
  Traffic traffic{.requests = 1, .text_requests = text_only_, .prompt_tokens = length, .cached_tokens = cached};

  std::uint32_t start = cached;
  for (const Stretch& stretch : {expected_, elsewhere_, seen_, Stretch{length, rest_}}) {
    const std::uint32_t end = std::clamp(stretch.end, start, length);
    traffic.missed_tokens[static_cast<std::size_t>(stretch.cause)] += end - start;
    start = end;
  }

  if (usage.cached_tokens && !text_only_) {
    traffic.compared_requests = 1;
    traffic.exact_predictions = cached == expected_.end;
    traffic.overpredicted_tokens = std::max(cached, expected_.end) - cached;
    traffic.underpredicted_tokens = std::max(cached, expected_.end) - expected_.end;
  }
  return traffic;
}

}  // namespace kvatlas::routing
