#include "decision_input.hpp"

#include <algorithm>

namespace kvatlas::routing {
namespace {

/// Whether a source should still hold a prefix of this length that it was sent.
bool still_held(const History::Visit& visit, std::uint32_t tokens, bool text_only, Time now,
                const SelectorOptions& options) {
  if (visit.pending > 0) return true;
  if (!visit.served || visit.served < visit.source->emptied) return false;
  const bool index_knows = !text_only && visit.source->index_is_believed(*visit.served);
  if (index_knows ? now - *visit.served >= options.provisional_ttl
                  : now - *visit.served >= options.history_ttl && visit.active == 0) {
    return false;
  }
  // An LRU cache drops it once it has been filled with newer blocks. Where the index will tell anyway, err low.
  const std::uint64_t capacity = visit.source->capacity_tokens();
  if (capacity == 0) return true;
  // The count of written tokens misses what was recomputed after a false hit, and would keep that belief alive.
  const std::uint64_t announced = visit.source->announced_blocks - visit.announced_blocks;
  if (index_knows && announced * visit.source->vitals.block_size > capacity) return false;
  const std::uint64_t newer = visit.source->written_tokens - visit.written_tokens;
  return tokens + newer * (index_knows ? 4 : 1) <= capacity;
}

/// A hybrid model continues from the end of an earlier prompt, but not from just any prefix of it.
bool could_resume(const History::Step& step, const History::Visit& visit, const Prompt& prompt) {
  if (!visit.source->vitals.needs_resume_points || prompt.text_only) return true;
  return step.whole && visit.ends_prompt && step.blocks * prompt.block_size < prompt.length;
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

void DecisionInput::find_visits(std::uint64_t decision) {
  visits.clear();
  for (const History::Step& step : path) {
    if (step.node->visits.size() <= 2 * candidates.size()) {
      for (const History::Visit& visit : step.node->visits) {
        if (visit.source->decision == decision) visits.emplace_back(&step, &visit);
      }
      continue;
    }
    for (const CandidateState& at : candidates) {
      if (const History::Visit* visit = step.node->visit_of(at.match->id)) visits.emplace_back(&step, visit);
    }
  }
}

void DecisionInput::find_due_prefixes(const SelectorOptions& options) {
  if (prompt->text_only) return;
  for (const auto& [step, visit] : visits) {
    const SourceStats& source = *visit->source;
    if (visit->served <= source.reset) continue;
    if (now - *visit->served < options.provisional_ttl || !could_resume(*step, *visit, *prompt)) continue;
    candidates[source.position].due = visit;
    candidates[source.position].due_tokens = tokens_of(*step);
  }
}

// Events can fail to show a source's prompts in many ways: orphans, skipped events, or tokens that differ from the
// engine's. Whatever the cause, it shows here, and the source is then routed by its history.
void DecisionInput::note_agreement() const {
  for (const CandidateState& at : candidates) {
    if (at.due == nullptr) continue;
    const std::uint32_t missing_blocks = (at.due_tokens - std::min(at.due_tokens, at.disk_tokens)) / block_size(at);
    const std::uint64_t removed_since = at.source->vitals.removed_blocks - at.due->removed_blocks;
    // Some engines keep a prompt's last block only if the reply goes on.
    if (missing_blocks == 0 && at.disk_tokens > 0) at.source->note_agreement(true);
    // The removal of one resume point can explain the loss of any number of blocks.
    const bool explained = at.source->vitals.needs_resume_points && removed_since > 0;
    if (missing_blocks > removed_since + 1 && !explained) at.source->note_agreement(false);
  }
}

void DecisionInput::add_history(const SelectorOptions& options) {
  for (const auto& [step, visit] : visits) {
    const std::uint32_t tokens = tokens_of(*step);
    CandidateState& candidate = candidates[visit->source->position];
    if (visit->active > 0) candidate.in_use_tokens = tokens;
    if (!could_resume(*step, *visit, *prompt)) continue;
    if (tokens <= candidate.disk_tokens || !still_held(*visit, tokens, prompt->text_only, now, options)) continue;
    candidate.device_tokens = candidate.host_tokens = candidate.disk_tokens = tokens - tokens % block_size(candidate);
  }
}

}  // namespace kvatlas::routing
