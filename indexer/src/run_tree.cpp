// The writer's side of the tree.
#include "run_tree.hpp"

#include <algorithm>
#include <mutex>

#include "events/flat_map.hpp"
#include "prefetch.hpp"

namespace kvatlas {
namespace {

constexpr std::uint64_t blocks_per_tick = 4096;
constexpr std::uint32_t max_hinted_branches = 8;
constexpr std::uint32_t blocks_per_line = Arena::line_bytes / sizeof(LocalHash);
// With its place in its parent's forks.
constexpr std::size_t bytes_per_run = sizeof(Run) + sizeof(Run::Fork);

std::uint32_t in_whole_lines(std::uint32_t blocks) {
  return (blocks + blocks_per_line - 1) / blocks_per_line * blocks_per_line;
}

auto fork_at(Run* run, std::uint32_t offset) {
  return std::partition_point(run->forks.begin(), run->forks.end(),
                              [&](const Run::Fork& fork) { return fork.offset < offset; });
}

void copy_locals(std::span<const StoredBlock> blocks, LocalHash* to) {
  for (const StoredBlock& block : blocks) *to++ = block.local;
}

}  // namespace

SourceSlot RunTree::take_slot() {
  if (free_slots_.empty()) {
    const std::lock_guard guard(lock_);
    sources_.emplace_back();
    return SourceSlot{static_cast<std::uint32_t>(sources_.size() - 1)};
  }
  const SourceSlot slot = free_slots_.back();
  free_slots_.pop_back();
  return slot;
}

void RunTree::free_slot(SourceSlot slot) {
  move_source(slot, slot, {});
  free_slots_.push_back(slot);
}

void RunTree::move_source(SourceSlot from, SourceSlot to, const SourceEntry& entry) {
  const std::lock_guard guard(lock_);
  hybrid_sources_ -= std::exchange(sources_[static_cast<std::size_t>(from)], {}).is_hybrid() ? 1 : 0;
  sources_[static_cast<std::size_t>(to)] = entry;
  hybrid_sources_ += entry.is_hybrid() ? 1 : 0;
}

Stretch RunTree::follow(Place place, std::span<const StoredBlock> blocks) {
  const LocalHash first = blocks.front().local;
  if (place.offset == place.run->size || place.run->locals[place.offset] != first) {
    Run* const existing = branch(place.run, place.offset, first);
    if (existing == nullptr) {
      if (blocks.size() > 1 && blocks.back().local == resume_hash) blocks = blocks.first(blocks.size() - 1);
      const bool at_end = place.offset == place.run->size && place.run != &root_ && place.offset < Run::max_blocks &&
                          first != resume_hash;
      blocks = blocks.first(std::min<std::size_t>(blocks.size(), Run::max_blocks - (at_end ? place.offset : 0)));
      return at_end ? append(place.run, blocks) : add_branch(place, blocks);
    }
    place = {existing, 0};
  }
  const LocalHash* const locals = place.run->locals + place.offset;
  const std::size_t most = std::min<std::size_t>(blocks.size(), place.run->size - place.offset);
  std::uint32_t count = 1;
  while (count < most && locals[count] == blocks[count].local) ++count;
  return {place.run, place.offset, place.offset + count};
}

void RunTree::reserve(Run* run, std::uint32_t blocks) {
  const std::uint32_t old_capacity = run->capacity;
  std::uint32_t capacity = in_whole_lines(blocks);
  if (!arena_.take_at(run->locals + old_capacity, (capacity - old_capacity) * sizeof(LocalHash))) {
    capacity = std::min(Run::max_blocks, std::max(capacity, in_whole_lines(old_capacity + old_capacity / 8)));
    auto* locals = static_cast<LocalHash*>(arena_.take(capacity * sizeof(LocalHash)));
    std::copy_n(run->locals, run->size.load(), locals);
    {
      const std::lock_guard guard(lock_);
      std::swap(run->locals, locals);
      if (Run* const above = run->parent->parent; above != nullptr && above->later_run == run) {
        above->later_locals = run->locals;
      }
    }
    arena_.give_back(locals, old_capacity * sizeof(LocalHash));
  }
  run_bytes_ += (capacity - old_capacity) * sizeof(LocalHash);
  run->capacity = capacity;
}

Stretch RunTree::append(Run* run, std::span<const StoredBlock> blocks) {
  const Stretch stretch{run, run->size, run->size + static_cast<std::uint32_t>(blocks.size())};
  if (stretch.end > run->capacity) reserve(run, stretch.end);
  copy_locals(blocks, run->locals + stretch.begin);
  run->size.store(stretch.end, std::memory_order_release);
  return stretch;
}

Stretch RunTree::add_branch(Place place, std::span<const StoredBlock> blocks) {
  const auto size = static_cast<std::uint32_t>(blocks.size());
  Run* const run = new (arena_.take(sizeof(Run))) Run{.size = size,
                                                      .parent = place.run,
                                                      .first = blocks.front().local,
                                                      .parent_offset = place.offset,
                                                      .depth = place.run->depth + place.offset,
                                                      .capacity = in_whole_lines(size)};
  run->locals = static_cast<LocalHash*>(arena_.take(run->capacity * sizeof(LocalHash)));
  copy_locals(blocks, run->locals);
  run_bytes_ += bytes_per_run + run->capacity * sizeof(LocalHash);
  auto fork = fork_at(place.run, place.offset);
  if (fork == place.run->forks.end() || fork->offset != place.offset) {
    fork = place.run->forks.insert(fork, {place.offset, 0});
  }
  // Where many prompts part, no branch is likelier than another, and lookups keep that run's line if it is not written.
  const bool crowded = ++fork->branches > max_hinted_branches;

  const std::lock_guard guard(lock_);
  branches_.insert(run);
  if (run->starts_with_resume_point()) {
    place.run->fork_bits |= 1U << place.offset % 32;
  } else if (!crowded) {
    place.run->newest_branch = run;
    place.run->fork_bits |= 1U << place.offset % 32;
    if (Run* const above = place.run->parent; above != nullptr && above->newest_branch == place.run) {
      above->later_run = run;
      above->later_locals = run->locals;
    }
  }
  return {run, 0, size};
}

void RunTree::mark_used(Run* run, std::uint32_t blocks) {
  blocks_since_tick_ += blocks;
  if (blocks_since_tick_ >= blocks_per_tick) {
    blocks_since_tick_ = 0;
    clock_.fetch_add(1, std::memory_order_relaxed);
  }
  const std::uint32_t now = clock_.load(std::memory_order_relaxed);
  for (; run != &root_ && run->used.load(std::memory_order_relaxed) != now; run = run->parent) {
    run->used.store(now, std::memory_order_relaxed);
  }
}

template <typename Change>
void RunTree::change_holds(Run* run, Change change) {
  run_bytes_ -= run->holds.memory_bytes();
  prefetch_bytes(run, sizeof(Run));
  prefetch_line(run->holds.all().data());
  const std::lock_guard guard(lock_);
  change(run->holds);
  run_bytes_ += run->holds.memory_bytes();
}

void RunTree::hold(Holder holder, Stretch stretch) {
  mark_used(stretch.run, stretch.end - stretch.begin);
  change_holds(stretch.run, [&](Holds& holds) { holds.add({holder, stretch.begin, stretch.end}); });
}

void RunTree::release(Holder holder, Stretch stretch) {
  change_holds(stretch.run, [&](Holds& holds) { holds.remove({holder, stretch.begin, stretch.end}); });
  if (stretch.end == stretch.run->size) prune(stretch.run);
}

void RunTree::release_all(SourceSlot slot, Run* run) {
  change_holds(run, [&](Holds& holds) { holds.remove_all(slot); });
  prune(run);
}

void RunTree::unlink(Run* run) {
  const auto fork = fork_at(run->parent, run->parent_offset);
  if (--fork->branches == 0) run->parent->forks.erase(fork);
  const auto entry = branches_.find(run);
  {
    const std::lock_guard guard(lock_);
    if (run->parent->newest_branch == run) run->parent->newest_branch = nullptr;
    branches_.erase(entry);
    shrink_if_sparse(branches_);
  }
  run_bytes_ -= bytes_per_run + run->capacity * sizeof(LocalHash) + run->holds.memory_bytes();
  arena_.give_back(run->locals, run->capacity * sizeof(LocalHash));
  run->~Run();
  arena_.give_back(run, sizeof(Run));
}

void RunTree::trim(Run* run, std::uint32_t blocks) {
  {
    const std::lock_guard guard(lock_);
    run->size.store(blocks, std::memory_order_relaxed);
  }
  const std::uint32_t spare = run->capacity - in_whole_lines(blocks);
  if (spare <= blocks / 8) return;
  run->capacity -= spare;
  run_bytes_ -= spare * sizeof(LocalHash);
  arena_.give_back(run->locals + run->capacity, spare * sizeof(LocalHash));
}

void RunTree::prune(Run* run) {
  while (run != &root_) {
    std::uint32_t needed = run->forks.empty() ? 0 : run->forks.back().offset;
    for (const Hold& hold : run->holds.all()) {
      if (needed == run->size) return;
      needed = std::max(needed, hold.end);
    }
    if (needed == run->size) return;
    if (needed > 0) return trim(run, needed);
    const Place from{run->parent, run->parent_offset};
    unlink(run);
    if (from.offset < from.run->size) return;
    run = from.run;
  }
}

std::size_t RunTree::memory_bytes() const {
  return run_bytes_ + branches_.bucket_count() * 2 * sizeof(Run*) + sources_.capacity() * sizeof(SourceEntry);
}

}  // namespace kvatlas
