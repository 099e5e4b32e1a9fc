#include "tier_pools.hpp"

#include <unordered_map>

namespace kvatlas::blockmgr {

TierPools::TierPools(const Capacities& capacities, EventSink* events, bool has_peers)
    : pools_{BlockPool(capacities[0]), BlockPool(capacities[1]), BlockPool(capacities[2])},
      has_peers_(has_peers),
      seals_{SealTable(capacities[0]), SealTable(capacities[1]), SealTable(capacities[2])},
      events_(events) {}

NodeId TierPools::find_sealed(Tier tier, Seal wanted) const {
  const BlockPool& pool = pools_[index_of(tier)];
  const auto hash = seals_[index_of(tier)].hash_of(wanted);
  const NodeId node = hash ? pool.find_held(*hash) : no_node;
  return node != no_node && seal(tier, pool[node].block) == wanted ? node : no_node;
}

TierStats TierPools::stats(Tier tier) const {
  const BlockPool& pool = pools_.at(index_of(tier));
  TierStats stats = counters_[index_of(tier)];
  stats.capacity = pool.capacity();
  stats.free = pool.free();
  stats.cached = pool.cached();
  stats.available = pool.available();
  return stats;
}

BlockKey TierPools::key(Tier tier, NodeId id) const {
  const BlockPool& pool = pools_[index_of(tier)];
  BlockKey key{.local = pool[id].local};
  if (pool[id].parent != no_node) key.parent = pool[pool[id].parent].hash;
  return key;
}

void TierPools::take(Tier tier, std::size_t count, std::vector<BlockId>& out) {
  const std::span<const BlockName> evicted = pool(tier).take(count, out);
  counters(tier).evicted += evicted.size();
  if (events_ == nullptr || evicted.empty()) return;
  flush();
  events_->removed(tier, evicted);
}

void TierPools::fill(Tier tier, NodeId id, BlockId block, Seal seal) {
  BlockPool& blocks = pool(tier);
  const Node& node = blocks[id];
  if (node.held()) return blocks.give_back(block);
  blocks.fill(id, block);
  seals_[index_of(tier)].set(block, seal, node.hash);
  if (node.detached) return;
  ++counters(tier).stored;
  if (events_ == nullptr) return;
  if (chain_.empty() || node.parent != chain_tail_ || tier != chain_tier_) {
    flush();
    chain_tier_ = tier;
    chain_parent_ = node.parent == no_node ? std::nullopt : std::optional(name_of(blocks[node.parent].hash));
  }
  chain_.push_back({name_of(node.hash), node.local});
  chain_tail_ = id;
}

void TierPools::flush() {
  if (chain_.empty()) return;
  events_->stored(chain_tier_, chain_parent_, chain_);
  chain_.clear();
}

void TierPools::lose(Tier tier, NodeId id) {
  const Node& node = pool(tier)[id];
  if (!node.held()) return;
  pool(tier).hollow(id);
  if (events_ == nullptr || node.detached) return;
  flush();
  events_->removed(tier, std::array{name_of(node.hash)});
}

void TierPools::restore(std::span<const SavedBlock> saved) {
  BlockPool& disk = pool(Tier::disk);
  std::unordered_map<SequenceHash, const SavedBlock*> unplaced;
  unplaced.reserve(saved.size());
  for (const SavedBlock& block : saved) {
    if (static_cast<std::size_t>(block.id) >= disk.capacity()) continue;
    unplaced[sequence_hash(block.key.parent, block.key.local)] = &block;
  }

  std::vector<NodeId> placed;
  std::vector<BlockId> used;
  std::vector<const SavedBlock*> ancestry;
  for (const SavedBlock& block : saved) {
    // Climb to the first ancestor that has been dealt with, then place the blocks on the way down.
    std::optional<SequenceHash> above = sequence_hash(block.key.parent, block.key.local);
    for (ancestry.clear(); above; above = ancestry.back()->key.parent) {
      const auto found = unplaced.extract(*above);
      if (!found) break;
      ancestry.push_back(found.mapped());
    }
    NodeId node = above ? disk.find(*above) : no_node;
    if (above && node == no_node) continue;
    for (auto next = ancestry.rbegin(); next != ancestry.rend(); ++next) {
      const BlockKey& key = (*next)->key;
      disk.pin(node);
      node = disk.extend(node, sequence_hash(key.parent, key.local), key.local, 0);
      fill(Tier::disk, node, (*next)->id, (*next)->seal);
      placed.push_back(node);
      used.push_back((*next)->id);
    }
  }
  flush();
  disk.take_exactly(used);
  // What was written first is evicted first.
  for (const NodeId node : placed) disk.unpin(node);
}

void TierPools::clear() {
  for (BlockPool& pool : pools_) pool.clear();
  ++generation_;
  if (events_ != nullptr) events_->cleared();
}

}  // namespace kvatlas::blockmgr
