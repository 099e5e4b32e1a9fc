#include "events/resolver.hpp"

#include <algorithm>
#include <cmath>

namespace kvatlas {
namespace {

/// Reads a dump, and keeps the names that each tier holds.
struct NamesByTier final : EventSink {
  FlatSet<BlockName>& of(Tier tier) { return names[static_cast<std::size_t>(tier)]; }

  void stored(Tier tier, std::optional<BlockName> /*parent*/, std::span<const StoredBlock> blocks) override {
    for (const StoredBlock& block : blocks) of(tier).insert(block.name);
  }
  void stored_by_name(Tier tier, std::span<const BlockName> added) override {
    of(tier).insert(added.begin(), added.end());
  }
  void removed(Tier tier, std::span<const BlockName> gone) override {
    for (const BlockName name : gone) of(tier).erase(name);
  }
  void cleared() override { names = {}; }

  std::array<FlatSet<BlockName>, tier_count> names;
};

}  // namespace

void Resolver::stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  totals_.stored_blocks += blocks.size();
  if (!survivors_[static_cast<std::size_t>(tier)].empty()) {
    for (const StoredBlock& block : blocks) check_survivor(tier, block.name);
  }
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
  for (const BlockName name : names) check_survivor(tier, name);
  hold(tier, names);
}

void Resolver::removed(Tier tier, std::span<const BlockName> names) {
  totals_.removed_blocks += names.size();
  if (auto& survivors = survivors_[static_cast<std::size_t>(tier)]; !survivors.empty()) {
    if (std::ranges::any_of(names, [&](BlockName name) { return survivors.contains(name); }))
      survivors = FlatSet<BlockName>();
  }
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
  survivors_ = {};
  held_blocks_ = {};
  digest_ = 0;
}

void Resolver::cleared_tier(Tier tier) {
  const std::uint64_t in_all_tiers = held_blocks_[0] + held_blocks_[1] + held_blocks_[2];
  if (in_all_tiers == held_blocks_[static_cast<std::size_t>(tier)]) return cleared();
  orphans_.clear();
  EventBatch events;
  dump(events);
  NamesByTier held;
  events.play(held);
  const FlatSet<BlockName> gone = std::exchange(held.of(tier), {});
  forget(tier, std::vector<BlockName>(gone.begin(), gone.end()));
  survivors_[static_cast<std::size_t>(tier)] = FlatSet<BlockName>();
  if (tier == Tier::device) survivors_ = std::move(held.names);
}

void Resolver::check_survivor(Tier tier, BlockName stored) {
  auto& survivors = survivors_[static_cast<std::size_t>(tier)];
  if (!survivors.contains(stored)) return;
  forget(tier, std::vector<BlockName>(survivors.begin(), survivors.end()));
  survivors = FlatSet<BlockName>();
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

void Resolver::drop_orphans_from(BlockName name) {
  orphans_.take(name);
  for (std::vector<BlockName> path{name}; !path.empty();) {
    if (const auto child = orphans_.take_child(path.back())) {
      path.push_back(child->block.name);
    } else {
      path.pop_back();
    }
  }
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
  for (const auto& survivors : survivors_) bytes += survivors.bucket_count() * 2 * sizeof(BlockName);
  return bytes;
}

}  // namespace kvatlas
