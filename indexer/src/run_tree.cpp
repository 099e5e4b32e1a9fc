// The writer's side of the tree.
#include "run_tree.hpp"

#include <algorithm>
#include <utility>

namespace kvatlas {
namespace {

constexpr std::uint64_t blocks_per_tick = 4096;
/// What is left of a run's own piece once its blocks have moved out.
constexpr std::size_t bare_run_bytes = Arena::in_grains(sizeof(Run));

/// The least capacity of at least this many blocks that ends on a grain, if the blocks come after `lead_bytes`.
std::uint32_t capacity_for(std::uint32_t blocks, std::size_t lead_bytes) {
  const std::size_t bytes = Arena::in_grains(lead_bytes + blocks * sizeof(LocalHash));
  return static_cast<std::uint32_t>((bytes - lead_bytes) / sizeof(LocalHash));
}

std::size_t lead_bytes(const Run& run) { return run.moved_locals == Arena::Ref::none ? sizeof(Run) : 0; }

void copy_locals(std::span<const StoredBlock> blocks, LocalHash* to) {
  for (const StoredBlock& block : blocks) *to++ = block.local;
}

}  // namespace

SourceSlot RunTree::take_slot() {
  if (free_slots_.empty()) {
    const std::lock_guard guard(memory_.lock);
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
  const std::lock_guard guard(memory_.lock);
  hybrid_sources_ -= std::exchange(sources_[static_cast<std::size_t>(from)], {}).is_hybrid() ? 1 : 0;
  sources_[static_cast<std::size_t>(to)] = entry;
  hybrid_sources_ += entry.is_hybrid() ? 1 : 0;
}

Stretch RunTree::follow(Place place, std::span<const StoredBlock> blocks) {
  const LocalHash first = blocks.front().local;
  if (Run& run = *place.run; place.offset == run.size || run.locals(arena())[place.offset] != first) {
    Run* const existing = run.branches.find(run, place.offset, first, arena());
    if (existing == nullptr) {
      if (blocks.size() > 1 && blocks.back().local == resume_hash) blocks = blocks.first(blocks.size() - 1);
      const bool at_end = place.offset == run.size && &run != &root_ && place.offset < Run::max_blocks &&
                          !run.was_cut && first != resume_hash;
      blocks = blocks.first(std::min<std::size_t>(blocks.size(), Run::max_blocks - (at_end ? place.offset : 0)));
      return at_end ? append(run, blocks) : add_branch(place, blocks);
    }
    place = {existing, 0};
  }
  const LocalHash* const locals = place.run->locals(arena()) + place.offset;
  const std::size_t most = std::min<std::size_t>(blocks.size(), place.run->size - place.offset);
  std::uint32_t count = 1;
  while (count < most && locals[count] == blocks[count].local) ++count;
  return {place.run, place.offset, place.offset + count};
}

void RunTree::reserve(Run& run, std::uint32_t blocks) {
  LocalHash* const locals = run.locals(arena());
  const std::uint32_t old_capacity = run.capacity;
  const std::uint32_t in_place = capacity_for(blocks, lead_bytes(run));
  if (memory_.arena.take_at(locals + old_capacity, (in_place - old_capacity) * sizeof(LocalHash))) {
    run.capacity = in_place;
    return;
  }
  // The run keeps the rest of its last grain.
  const std::uint32_t kept = capacity_for(0, lead_bytes(run));
  run.capacity = capacity_for(std::max(blocks, old_capacity + old_capacity / 16), 0);
  auto* const moved = static_cast<LocalHash*>(memory_.arena.take(run.capacity * sizeof(LocalHash)));
  std::copy_n(locals, run.size.load(), moved);
  run.moved_locals.store(Arena::ref_of(moved), std::memory_order_release);
  if (old_capacity > kept) memory_.retire(locals + kept, (old_capacity - kept) * sizeof(LocalHash));
}

Stretch RunTree::append(Run& run, std::span<const StoredBlock> blocks) {
  const Stretch stretch{&run, run.size, run.size + static_cast<std::uint32_t>(blocks.size())};
  if (stretch.end > run.capacity) reserve(run, stretch.end);
  copy_locals(blocks, run.locals(arena()) + stretch.begin);
  run.size.store(static_cast<std::uint16_t>(stretch.end), std::memory_order_release);
  return stretch;
}

Stretch RunTree::add_branch(Place place, std::span<const StoredBlock> blocks) {
  Run& parent = *place.run;
  const auto size = static_cast<std::uint16_t>(blocks.size());
  const auto capacity = static_cast<std::uint16_t>(capacity_for(size, sizeof(Run)));
  Run* const run = new (memory_.arena.take(sizeof(Run) + capacity * sizeof(LocalHash)))
      Run{.depth = parent.depth + place.offset,
          .parent = &parent == &root_ ? Arena::Ref::none : Arena::ref_of(&parent),
          .size = size,
          .capacity = capacity,
          .starts_with_resume_point = blocks.front().local == resume_hash};
  copy_locals(blocks, run->locals(arena()));
  parent.branches.add(place.offset, *run, memory_);
  leave_hint(*run);
  return {run, 0, size};
}

void RunTree::leave_hint(Run& run) {
  Run* above = &run;
  for (int levels = 0; levels < 4; ++levels) {
    const Run* const below = std::exchange(above, parent_of(*above));
    if (above == &root_ || above->branches.first() != Arena::ref_of(below)) return;
  }
  above->later_run.store(Arena::ref_of(&run), std::memory_order_relaxed);
}

void RunTree::mark_used(Run* run, std::uint32_t blocks) {
  blocks_since_tick_ += blocks;
  if (blocks_since_tick_ >= blocks_per_tick) {
    blocks_since_tick_ = 0;
    clock_.fetch_add(1, std::memory_order_relaxed);
  }
  const std::uint32_t now = clock_.load(std::memory_order_relaxed);
  for (; run != &root_ && run->used.load(std::memory_order_relaxed) != now; run = parent_of(*run)) {
    run->used.store(now, std::memory_order_relaxed);
  }
}

void RunTree::hold(Holder holder, Stretch stretch) {
  mark_used(stretch.run, stretch.end - stretch.begin);
  stretch.run->holds.add(stretch.held_by(holder), memory_);
}

void RunTree::release(Holder holder, Stretch stretch) {
  stretch.run->holds.remove(stretch.held_by(holder), memory_);
  if (stretch.end == stretch.run->size) prune(stretch.run);
}

void RunTree::release_all(SourceSlot slot, Run* run) {
  run->holds.remove_all(slot, memory_);
  prune(run);
}

void RunTree::free(Run& run) {
  const std::size_t locals_bytes = run.capacity * sizeof(LocalHash);
  if (lead_bytes(run) != 0) return memory_.retire(&run, sizeof(Run) + locals_bytes);
  memory_.retire(run.locals(arena()), locals_bytes);
  memory_.retire(&run, bare_run_bytes);
}

void RunTree::cut(Run& run, std::uint32_t blocks) {
  run.size.store(static_cast<std::uint16_t>(blocks), std::memory_order_relaxed);
  run.was_cut = true;
  // The rest of the run is likely to go soon, so a short tail waits for it.
  constexpr std::uint32_t least_spare = 16;
  const std::uint32_t spare = run.capacity - capacity_for(blocks, lead_bytes(run));
  if (spare <= std::max(least_spare, blocks / 8)) return;
  run.capacity -= spare;
  memory_.retire(run.locals(arena()) + run.capacity, spare * sizeof(LocalHash));
}

void RunTree::prune(Run* run) {
  while (run != &root_) {
    std::uint32_t needed = 0;
    Hold only;
    for (const Hold& hold : run->holds.all(arena(), only)) {
      if (hold.end == run->size) return;
      needed = std::max<std::uint32_t>(needed, hold.end);
    }
    needed = std::max(needed, run->branches.last_offset(*run, arena()));
    if (needed == run->size) return;
    if (needed > 0) return cut(*run, needed);

    Run* const parent = parent_of(*run);
    const std::uint32_t offset = run->depth - parent->depth;
    parent->branches.remove(offset, *run, memory_);
    free(*run);
    if (offset < parent->size) return;
    run = parent;
  }
}

}  // namespace kvatlas
