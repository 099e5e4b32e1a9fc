#include "routing/handover.hpp"

namespace kvatlas {
namespace {

/// Listing goes through the whole history, under the selector's lock.
constexpr Duration list_every = std::chrono::seconds(1);

}  // namespace

void Handover::advance(Time now) {
  const auto view = fleet_.view();
  const std::lock_guard guard(mutex_);
  std::map<SourceId, Move> moves;
  for (const FleetSource* source : view->sources) {
    if (!source->has_peers) continue;
    const auto known = moves_.find(source->id());
    const bool is_drained = source->is_leaving();
    const bool goes_on = known != moves_.end() && known->second.is_drain == is_drained;
    if (!goes_on && !is_drained && !source->in_service()) continue;

    const SourceKey& key = source->key();
    Move& move = moves[source->id()] = goes_on ? std::move(known->second) : Move{is_drained};
    if (is_drained) {
      list_conversations(*source, move, now);
    } else if (!goes_on) {
      list_hot_prefixes(*source, move);
    }
    order_fetches(*view->pool(key.model, key.routing_group), *source, move, now);
  }
  moves_ = std::move(moves);
}

// They take only room that is free, and at most a quarter of the host tier.
void Handover::list_hot_prefixes(const FleetSource& source, Move& move) const {
  const SourceVitals vitals = source.cache->vitals();
  const std::uint64_t capacity = vitals.capacity_blocks[static_cast<std::size_t>(Tier::host)];
  std::uint64_t room =
      std::min(capacity / 4, capacity - std::min(capacity, vitals.blocks[static_cast<std::size_t>(Tier::host)]));
  for (std::vector<LocalHash>& prefix : selector_.hot_prefixes({source.key().model, source.key().routing_group})) {
    if (prefix.size() > room) continue;
    room -= prefix.size();
    move.waiting.push_back(std::move(prefix));
  }
}

// The requests that were running when the drain began go on storing blocks, so the list is made again after them.
void Handover::list_conversations(const FleetSource& source, Move& move, Time now) const {
  const std::uint64_t stored = source.cache->counts().stored_blocks;
  if (!move.waiting.empty() || !move.open.empty() || move.listed_at_blocks == stored) return;
  if (move.listed_at_blocks && now - move.listed < list_every && selector_.load(source.id()).requests > 0) return;
  move.listed_at_blocks = stored;
  move.listed = now;
  std::ranges::move(selector_.conversations(source.id(), now), std::back_inserter(move.waiting));
}

void Handover::order_fetches(const FleetPool& pool, const FleetSource& source, Move& move, Time now) const {
  std::erase_if(move.open, [](const auto& fetch) { return fetch->progress().is_over; });
  for (; !move.waiting.empty() && move.open.size() < max_open_fetches; move.waiting.pop_front()) {
    Prompt prompt = hash_prompt(*pool.index, std::move(move.waiting.front()));
    ++prompt.length;  // the next turn is longer, so it can use the last block too
    std::vector<Candidate> candidates = find_candidates(*pool.index, prompt);
    for (std::size_t i = 0; i < candidates.size(); ++i) {
      const FleetSource& other = pool.sources[i];
      candidates[i].role = other.role;
      candidates[i].reported_cache_tokens = other.cache_tokens;
      candidates[i].eligible = move.is_drain ? other.in_service() && other.role == source.role : &other == &source;
    }
    if (auto fetch = selector_.copy(prompt, candidates, now)) move.open.push_back(std::move(fetch));
  }
}

std::size_t Handover::moving(SourceId source) const {
  const std::lock_guard guard(mutex_);
  const auto found = moves_.find(source);
  return found != moves_.end() && found->second.is_drain ? found->second.waiting.size() + found->second.open.size() : 0;
}

}  // namespace kvatlas
