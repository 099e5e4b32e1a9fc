#include "events/resolver.hpp"

#include <algorithm>
#include <cmath>

namespace kvatlas {

void Resolver::stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  totals_.stored_blocks += blocks.size();
  if (!prepare(parent, blocks)) {
    blocks = wait_for_parent(tier, *parent, blocks);
    if (blocks.empty()) return;
    parent = blocks.front().name;
    hold(tier, {&*parent, 1});
    blocks = blocks.subspan(1);
  }
  if (blocks.empty()) return;
  const std::size_t taken = attach(tier, parent, blocks);
  if (taken < blocks.size()) ++totals_.refused_stores;
  if (!orphans_.empty()) adopt_orphans(blocks.first(taken));
}

// A known block keeps its place even when its parent has gone, so only the blocks before the first known one wait.
// Returns the chain from that one on.
std::span<const StoredBlock> Resolver::wait_for_parent(Tier tier, BlockName parent,
                                                       std::span<const StoredBlock> blocks) {
  for (; !blocks.empty(); blocks = blocks.subspan(1)) {
    const StoredBlock& block = blocks.front();
    const auto known = local_of(block.name);
    if (known == block.local) break;
    if (known || !orphans_.add(tier, parent, block)) {
      ++totals_.refused_stores;
      return {};
    }
    ++totals_.orphaned_blocks;
    parent = block.name;
  }
  return blocks;
}

void Resolver::hold_copies(const Orphans::Block& orphan) {
  for (std::size_t tier = 0; tier < tier_count; ++tier) {
    for (std::uint32_t copy = 0; copy < orphan.copies[tier]; ++copy) {
      hold(static_cast<Tier>(tier), {&orphan.block.name, 1});
    }
  }
}

void Resolver::adopt_orphans(std::span<const StoredBlock> parents) {
  // A block may have waited for its parent under one name, and have come now under another. No name is both known
  // and waiting after this.
  for (const StoredBlock& block : parents) {
    if (const auto own = orphans_.take(block.name); own && own->block == block) hold_copies(*own);
  }
  std::vector<BlockName> path;
  for (const StoredBlock& block : parents) {
    path.push_back(block.name);
    while (!path.empty()) {
      auto child = orphans_.take_child(path.back());
      if (!child) {
        path.pop_back();
        continue;
      }
      auto* const first = std::find_if(child->copies.begin(), child->copies.end(), [](auto n) { return n > 0; });
      attach(static_cast<Tier>(first - child->copies.begin()), path.back(), {&child->block, 1});
      --*first;
      hold_copies(*child);
      path.push_back(child->block.name);
    }
  }
}

void Resolver::stored_by_name(Tier tier, std::span<const BlockName> names) {
  totals_.stored_blocks += names.size();
  hold(tier, names);
}

void Resolver::removed(Tier tier, std::span<const BlockName> names) {
  totals_.removed_blocks += names.size();
  auto& copies = further_copies_[static_cast<std::size_t>(tier)];
  std::size_t start = 0;
  for (std::size_t at = 0; at < names.size() && !copies.empty(); ++at) {
    const auto found = copies.find(names[at]);
    if (found == copies.end()) continue;
    if (--found.value() == 0) copies.erase(found);
    release(tier, names.subspan(start, at - start));
    start = at + 1;
  }
  release(tier, names.subspan(start));
  shrink_if_sparse(copies);
}

void Resolver::cleared() {
  ++totals_.clears;
  release_all();
  orphans_.clear();
  further_copies_ = {};
  held_blocks_ = {};
  digest_ = 0;
}

void Resolver::stored_again(Tier tier, BlockName name) {
  if (count_copies_) ++further_copies_[static_cast<std::size_t>(tier)][name];
}

void Resolver::stored_unknown(Tier tier, BlockName name) {
  if (!orphans_.add_by_name(tier, name)) ++totals_.unknown_names;
}

void Resolver::removed_unknown(Tier tier, BlockName name) {
  if (!orphans_.remove(tier, name)) ++totals_.unknown_names;
}

void Resolver::forget(Tier tier, std::span<const BlockName> names) {
  auto& copies = further_copies_[static_cast<std::size_t>(tier)];
  for (const BlockName name : names) copies.erase(name);
  shrink_if_sparse(copies);
  release(tier, names);
}

void Resolver::forget_orphans(double share) {
  orphans_.drop_oldest(static_cast<std::size_t>(std::ceil(share * static_cast<double>(orphans_.size()))));
}

void Resolver::dump_unresolved(EventBatch& events) const {
  for (std::size_t tier = 0; tier < tier_count; ++tier) {
    for (const auto& [name, copies] : further_copies_[tier]) {
      for (std::uint32_t copy = 0; copy < copies; ++copy) events.stored_by_name(static_cast<Tier>(tier), {&name, 1});
    }
  }
  orphans_.dump(events);
}

std::size_t Resolver::unresolved_bytes() const {
  std::size_t bytes = orphans_.memory_bytes();
  for (const auto& copies : further_copies_) bytes += memory_of(copies);
  return bytes;
}

}  // namespace kvatlas
