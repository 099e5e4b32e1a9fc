#include "tests/indexer/cache_model.hpp"

#include <algorithm>

#include "events/mix.hpp"

namespace kvatlas::test {

void CacheModel::add_copy(Block& block, Tier tier) const {
  int& copies = block.copies[static_cast<std::size_t>(tier)];
  copies = count_copies_ ? copies + 1 : 1;
}

void CacheModel::stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  for (const auto& [name, local] : blocks) {
    Path path;
    if (parent && blocks_.contains(*parent)) path = blocks_[*parent].path;
    if (!parent || !path.empty()) path.push_back(local);

    const auto old = blocks_.find(name);
    if (old == blocks_.end() || (old->second.path.empty() && !path.empty() && old->second.local != local)) {
      if (parent == name) break;
      blocks_[name] = {local, parent, path};
    } else if (old->second.local != local || (old->second.path.empty() && parent == name)) {
      break;
    } else if (old->second.path.empty()) {
      old->second.path = path;
    } else if (!path.empty() && path != old->second.path) {
      break;
    }
    add_copy(blocks_[name], tier);
    parent = name;
  }
  place_orphans();
}

void CacheModel::place_orphans() {
  for (bool placed = true; placed;) {
    placed = false;
    for (auto& [name, block] : blocks_) {
      if (!block.path.empty()) continue;
      const auto parent = blocks_.find(block.parent.value());
      if (parent == blocks_.end() || parent->second.path.empty()) continue;
      block.path = parent->second.path;
      block.path.push_back(block.local);
      placed = true;
    }
  }
}

void CacheModel::stored_by_name(Tier tier, std::span<const BlockName> names) {
  for (const BlockName name : names) {
    if (blocks_.contains(name)) add_copy(blocks_[name], tier);
  }
}

void CacheModel::removed(Tier tier, std::span<const BlockName> names) {
  for (const BlockName name : names) {
    if (!blocks_.contains(name)) continue;
    auto& copies = blocks_[name].copies;
    copies[static_cast<std::size_t>(tier)] = std::max(0, copies[static_cast<std::size_t>(tier)] - 1);
    if (copies == std::array{0, 0, 0}) blocks_.erase(name);
  }
}

bool CacheModel::holds(const Path& prompt, std::size_t depth, Tier tier) const {
  if (depth >= prompt.size()) return false;
  for (const auto& [name, block] : blocks_) {
    if (block.path.size() == depth + 1 && block.copies[static_cast<std::size_t>(tier)] > 0 &&
        std::equal(block.path.begin(), block.path.end(), prompt.begin())) {
      return true;
    }
  }
  return false;
}

Match CacheModel::match(SourceId id, const Path& prompt) const {
  Match match{id};
  std::uint32_t depth = 0;
  while (holds(prompt, depth, Tier::device)) ++depth;
  match.device = depth;
  while (holds(prompt, depth, Tier::host)) ++depth;
  match.host = depth;
  while (holds(prompt, depth, Tier::host) || holds(prompt, depth, Tier::disk)) ++depth;
  match.disk = depth;
  return match;
}

std::array<std::uint64_t, tier_count> CacheModel::held_blocks() const {
  std::array<std::uint64_t, tier_count> counts{};
  for (const auto& [name, block] : blocks_) {
    for (std::size_t tier = 0; tier < tier_count; ++tier) counts[tier] += !block.path.empty() && block.copies[tier] > 0;
  }
  return counts;
}

std::uint64_t CacheModel::digest() const {
  std::uint64_t sum = 0;
  for (const auto& [name, block] : blocks_) {
    for (std::size_t tier = 0; tier < tier_count; ++tier) {
      if (block.path.empty() || block.copies[tier] == 0) continue;
      sum += block_digest(name, block.local, block.path.size() - 1, static_cast<Tier>(tier));
    }
  }
  return sum;
}

}  // namespace kvatlas::test
