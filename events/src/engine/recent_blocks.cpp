#include "recent_blocks.hpp"

#include <algorithm>

namespace kvatlas {

void RecentBlocks::add(std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  ring_.resize(std::min(capacity, ring_.size() + blocks.size()));
  BlockName previous = parent.value_or(blocks.front().name);
  std::size_t slot = added_;
  for (const StoredBlock& block : blocks) {
    ring_[slot++ % capacity] = {block, previous};
    previous = block.name;
  }
  added_ += blocks.size();
}

void RecentBlocks::index_new_entries() {
  if (slots_.size() > 2 * capacity) {
    slots_.clear();
    indexed_ = 0;
  }
  for (indexed_ = std::max(indexed_, added_ - ring_.size()); indexed_ < added_; ++indexed_) {
    slots_[ring_[indexed_ % capacity].block.name] = indexed_ % capacity;
  }
}

bool RecentBlocks::chain(BlockName last, std::span<LocalHash> locals, std::optional<BlockName>& parent) {
  index_new_entries();
  parent = last;
  for (std::size_t i = locals.size(); i-- > 0;) {
    const auto found = parent ? slots_.find(*parent) : slots_.end();
    if (found == slots_.end() || ring_[found->second].block.name != parent) return false;
    const Entry& entry = ring_[found->second];
    locals[i] = entry.block.local;
    parent = entry.parent == entry.block.name ? std::nullopt : std::optional(entry.parent);
  }
  return true;
}

}  // namespace kvatlas
