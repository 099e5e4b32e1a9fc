#include "survey.hpp"

#include <algorithm>

namespace kvatlas::routing {
namespace {

/// Whether a source should still hold a prefix of this length that it was sent.
bool still_held(const History::Visit& visit, std::uint32_t tokens, bool index_knows, Time now,
                const SelectorOptions& options) {
  if (visit.pending > 0) return true;
  if (!visit.served || visit.served < visit.account->emptied) return false;
  if (index_knows ? now - *visit.served >= options.provisional_ttl
                  : now - *visit.served >= options.history_ttl && visit.active == 0) {
    return false;
  }
  // An LRU cache drops it once it has been filled with newer blocks. Where the index will tell anyway, err low.
  const std::uint64_t capacity = visit.account->capacity_tokens();
  const std::uint64_t newer = visit.account->written_tokens - visit.written_tokens;
  return capacity == 0 || tokens + newer * (index_knows ? 4 : 1) <= capacity;
}

}  // namespace

std::uint32_t Survey::tokens_of(const History::Step& step) const {
  return static_cast<std::uint32_t>(step.blocks * prompt->block_size);
}

std::uint32_t Survey::block_size(const Standing& standing) const {
  const std::uint32_t own = standing.candidate->vitals.block_size;
  return own ? own : std::max(prompt->block_size, 1U);
}

std::uint32_t Survey::hit(const Standing& standing, std::uint32_t matched_tokens) const {
  if (matched_tokens == 0 || prompt->length == 0) return 0;
  const std::uint32_t usable = std::min(matched_tokens, prompt->length - 1);
  return usable - usable % block_size(standing);
}

void Survey::add_history(std::uint64_t decision, const SelectorOptions& options) {
  for (const History::Step& step : path) {
    const std::uint32_t tokens = tokens_of(step);
    for (const History::Visit& visit : step.node->visits) {
      if (visit.account->decision != decision) continue;
      Standing& standing = standings[visit.account->position];
      if (visit.active > 0) standing.in_use_tokens = tokens;
      const bool index_knows = visit.account->in_sync() && !prompt->text_only;
      if (tokens <= standing.disk_tokens || !still_held(visit, tokens, index_knows, now, options)) continue;
      standing.device_tokens = standing.host_tokens = standing.disk_tokens = tokens - tokens % block_size(standing);
    }
  }
}

}  // namespace kvatlas::routing
