#include "decision_input.hpp"

#include <algorithm>

namespace kvatlas::routing {
namespace {

/// Whether a source should still hold a prefix of this length that it was sent.
bool still_held(const History::Visit& visit, std::uint32_t tokens, bool index_knows, Time now,
                const SelectorOptions& options) {
  if (visit.pending > 0) return true;
  if (!visit.served || visit.served < visit.source->emptied) return false;
  if (index_knows ? now - *visit.served >= options.provisional_ttl
                  : now - *visit.served >= options.history_ttl && visit.active == 0) {
    return false;
  }
  // An LRU cache drops it once it has been filled with newer blocks. Where the index will tell anyway, err low.
  const std::uint64_t capacity = visit.source->capacity_tokens();
  const std::uint64_t newer = visit.source->written_tokens - visit.written_tokens;
  return capacity == 0 || tokens + newer * (index_knows ? 4 : 1) <= capacity;
}

}  // namespace

std::uint32_t DecisionInput::tokens_of(const History::Step& step) const {
  return static_cast<std::uint32_t>(step.blocks * prompt->block_size);
}

std::uint32_t DecisionInput::block_size(const CandidateState& candidate) const {
  const std::uint32_t own = candidate.match->vitals.block_size;
  return own ? own : std::max(prompt->block_size, 1U);
}

std::uint32_t DecisionInput::hit(const CandidateState& candidate, std::uint32_t matched_tokens) const {
  if (matched_tokens == 0 || prompt->length == 0) return 0;
  const std::uint32_t usable = std::min(matched_tokens, prompt->length - 1);
  return usable - usable % block_size(candidate);
}

void DecisionInput::pass_over_suspects() {
  std::size_t suspects = 0;
  std::uint32_t best_other_tokens = 0;
  for (const std::size_t position : eligible) {
    const CandidateState& at = candidates[position];
    suspects += at.match->suspect;
    if (!at.match->suspect) best_other_tokens = std::max(best_other_tokens, at.disk_tokens);
  }
  if (suspects == 0 || 2 * suspects > eligible.size()) return;
  std::erase_if(eligible, [&](std::size_t position) {
    return candidates[position].match->suspect && candidates[position].disk_tokens <= best_other_tokens;
  });
}

void DecisionInput::add_history(std::uint64_t decision, const SelectorOptions& options) {
  for (const History::Step& step : path) {
    const std::uint32_t tokens = tokens_of(step);
    for (const History::Visit& visit : step.node->visits) {
      if (visit.source->decision != decision) continue;
      CandidateState& candidate = candidates[visit.source->position];
      if (visit.active > 0) candidate.in_use_tokens = tokens;
      const bool index_knows = visit.source->in_sync() && !prompt->text_only;
      if (tokens <= candidate.disk_tokens || !still_held(visit, tokens, index_knows, now, options)) continue;
      candidate.device_tokens = candidate.host_tokens = candidate.disk_tokens = tokens - tokens % block_size(candidate);
    }
  }
}

}  // namespace kvatlas::routing
