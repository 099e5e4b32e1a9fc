#include "early_prompts.hpp"

#include <utility>

namespace kvatlas::routing {

void EarlyPrompts::keep(const Prompt& prompt, std::shared_ptr<SourceStats> source, Time now) {
  if (prompt.tokens.empty() || prompt.tokens.size() != prompt.length || prompt.length > max_tokens) return;
  for (tokens_ += prompt.length; tokens_ > max_tokens; entries_.pop_front()) tokens_ -= entries_.front().tokens.size();
  source->pool->has_early_prompts = true;
  entries_.push_back(
      {{prompt.tokens.begin(), prompt.tokens.end()}, prompt.seed, prompt.block_size, std::move(source), now});
}

void EarlyPrompts::rehash(PoolStats& pool, std::uint32_t block_size, History& history) {
  if (!std::exchange(pool.has_early_prompts, false)) return;
  std::vector<History::Step> path;
  entries_.remove_if([&](const Entry& entry) {
    if (entry.source->pool.get() != &pool) return false;
    tokens_ -= entry.tokens.size();
    if (entry.guessed_size == block_size) return true;
    const Prompt prompt{.hashes = local_hashes(entry.tokens, block_size, entry.seed)};
    history.find(prompt, pool, path);
    History::Node* const last = history.begin(prompt, path, entry.source);
    history.end_prefill(last, *entry.source, entry.sent);
    history.end(last, *entry.source, entry.sent);
    return true;
  });
}

}  // namespace kvatlas::routing
