#include "events/orphans.hpp"

namespace kvatlas {

void Orphans::add_copy(Entry& entry, Tier tier) const {
  std::uint32_t& copies = entry.copies[static_cast<std::size_t>(tier)];
  copies = count_copies_ ? copies + 1 : 1;
}

bool Orphans::add(Tier tier, BlockName parent, StoredBlock block) {
  if (block.name == parent) return false;
  if (const auto found = by_name_.find(block.name); found != by_name_.end()) {
    if (found->second->block != block) return false;
    add_copy(*found->second, tier);
    return true;
  }
  Entry& entry = by_age_.emplace_back(Entry{{block, parent}});
  add_copy(entry, tier);
  by_name_.emplace(block.name, std::prev(by_age_.end()));
  entry.older_sibling = std::exchange(newest_child_[parent], &entry);
  if (entry.older_sibling != nullptr) entry.older_sibling->newer_sibling = &entry;
  if (size() > max_blocks_) drop_oldest(1);
  return true;
}

bool Orphans::add_by_name(Tier tier, BlockName name) {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return false;
  add_copy(*found->second, tier);
  return true;
}

bool Orphans::remove(Tier tier, BlockName name) {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return false;
  auto& copies = found->second->copies;
  if (copies[static_cast<std::size_t>(tier)] == 0) return false;
  --copies[static_cast<std::size_t>(tier)];
  if (copies == decltype(Block::copies){}) take(name);
  return true;
}

const Orphans::Block* Orphans::find(BlockName name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &*found->second;
}

std::vector<BlockName> Orphans::children_of(BlockName parent) const {
  std::vector<BlockName> names;
  const auto newest = newest_child_.find(parent);
  if (newest == newest_child_.end()) return names;
  for (const Entry* child = newest->second; child != nullptr; child = child->older_sibling) {
    names.push_back(child->block.name);
  }
  return names;
}

std::optional<Orphans::Block> Orphans::take(BlockName name) {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return std::nullopt;
  const auto entry = found->second;
  if (entry->older_sibling != nullptr) entry->older_sibling->newer_sibling = entry->newer_sibling;
  if (entry->newer_sibling != nullptr) {
    entry->newer_sibling->older_sibling = entry->older_sibling;
  } else if (entry->older_sibling != nullptr) {
    newest_child_[entry->parent] = entry->older_sibling;
  } else {
    newest_child_.erase(entry->parent);
  }
  const Block block = *entry;
  by_name_.erase(name);
  by_age_.erase(entry);
  shrink_if_sparse(by_name_);
  shrink_if_sparse(newest_child_);
  return block;
}

std::optional<Orphans::Block> Orphans::take_child(BlockName parent) {
  const auto found = newest_child_.find(parent);
  return found == newest_child_.end() ? std::nullopt : take(found->second->block.name);
}

void Orphans::drop_oldest(std::size_t count) {
  for (; count > 0 && !empty(); --count, ++dropped_) take(by_age_.front().block.name);
}

void Orphans::clear() {
  by_age_.clear();
  by_name_ = {};
  newest_child_ = {};
  shrink_if_sparse(by_name_);
  shrink_if_sparse(newest_child_);
}

void Orphans::dump(EventSink& sink) const {
  for (const Entry& entry : by_age_) {
    for (std::size_t tier = 0; tier < tier_count; ++tier) {
      for (std::uint32_t copy = 0; copy < entry.copies[tier]; ++copy) {
        sink.stored(static_cast<Tier>(tier), entry.parent, {&entry.block, 1});
      }
    }
  }
}

std::size_t Orphans::memory_bytes() const {
  return size() * (sizeof(Entry) + 3 * sizeof(void*)) + memory_of(by_name_) + memory_of(newest_child_);
}

}  // namespace kvatlas
