// The writer's side of the tree.
#include "indexer/src/run_tree.hpp"

#include <algorithm>
#include <cstdlib>
#include <mutex>

namespace kvatlas {
namespace {

constexpr std::uint64_t blocks_per_tick = 4096;
// With what malloc adds to a run's three allocations, and its place in its parent's forks.
constexpr std::size_t bytes_per_run = sizeof(Run) + 48 + sizeof(Run::Fork);

auto fork_at(Run* run, std::uint32_t offset) {
  return std::partition_point(run->forks.begin(), run->forks.end(),
                              [&](const Run::Fork& fork) { return fork.offset < offset; });
}

void copy_locals(std::span<const StoredBlock> blocks, LocalHash* to) {
  for (const StoredBlock& block : blocks) *to++ = block.local;
}

}  // namespace

Seat RunTree::take_seat() {
  if (free_seats_.empty()) {
    const std::lock_guard guard(lock_);
    occupants_.emplace_back();
    return Seat{static_cast<std::uint32_t>(occupants_.size() - 1)};
  }
  const Seat seat = free_seats_.back();
  free_seats_.pop_back();
  return seat;
}

void RunTree::leave_seat(Seat seat) {
  move_occupant(seat, seat, {});
  free_seats_.push_back(seat);
}

void RunTree::move_occupant(Seat from, Seat to, const Occupant& occupant) {
  const std::lock_guard guard(lock_);
  occupants_[static_cast<std::size_t>(from)] = {};
  occupants_[static_cast<std::size_t>(to)] = occupant;
}

Stretch RunTree::follow(Place place, std::span<const StoredBlock> blocks) {
  const LocalHash first = blocks.front().local;
  if (place.offset == place.run->size || place.run->locals[place.offset] != first) {
    Run* const existing = branch(place.run, place.offset, first);
    if (existing == nullptr) {
      const bool at_end = place.offset == place.run->size && place.run != &root_;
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

void RunTree::reallocate(Run* run, std::uint32_t capacity) {
  void* const locals = std::realloc(run->locals, capacity * sizeof(LocalHash));
  if (locals == nullptr) throw std::bad_alloc();
  run_bytes_ += (std::size_t{capacity} - run->capacity) * sizeof(LocalHash);
  run->locals = static_cast<LocalHash*>(locals);
  run->capacity = capacity;
}

Stretch RunTree::append(Run* run, std::span<const StoredBlock> blocks) {
  const Stretch stretch{run, run->size, run->size + static_cast<std::uint32_t>(blocks.size())};
  if (stretch.end > run->capacity) {
    const std::lock_guard guard(lock_);
    reallocate(run, std::max(stretch.end, run->capacity + run->capacity / 8 + 2));
  }
  copy_locals(blocks, run->locals + stretch.begin);
  const std::lock_guard guard(lock_);
  run->size = stretch.end;
  return stretch;
}

Stretch RunTree::add_branch(Place place, std::span<const StoredBlock> blocks) {
  auto run = std::make_unique<Run>();
  run->parent = place.run;
  run->parent_offset = place.offset;
  run->first = blocks.front().local;
  run->depth = place.run->depth + place.offset;
  run->size = static_cast<std::uint32_t>(blocks.size());
  reallocate(run.get(), run->size);
  copy_locals(blocks, run->locals);
  run_bytes_ += bytes_per_run;

  const std::lock_guard guard(lock_);
  auto fork = fork_at(place.run, place.offset);
  if (fork == place.run->forks.end() || fork->offset != place.offset) {
    fork = place.run->forks.insert(fork, {place.offset, 0});
  }
  ++fork->branches;
  branches_.emplace(BranchKey{place.run, run->first, place.offset}, run.get());
  place.run->newest_branch = run.get();
  const std::uint32_t size = run->size;
  return {run.release(), 0, size};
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

void RunTree::hold(Holder holder, Stretch stretch) {
  mark_used(stretch.run, stretch.end - stretch.begin);
  Holds& holds = stretch.run->holds;
  run_bytes_ -= holds.memory_bytes();
  const std::lock_guard guard(lock_);
  holds.add({holder, stretch.begin, stretch.end});
  run_bytes_ += holds.memory_bytes();
}

void RunTree::release(Holder holder, Stretch stretch) {
  Holds& holds = stretch.run->holds;
  run_bytes_ -= holds.memory_bytes();
  const std::lock_guard guard(lock_);
  holds.remove({holder, stretch.begin, stretch.end});
  run_bytes_ += holds.memory_bytes();
  if (stretch.end == stretch.run->size) prune_locked(stretch.run);
}

void RunTree::release_all(Seat seat, Run* run) {
  run_bytes_ -= run->holds.memory_bytes();
  const std::lock_guard guard(lock_);
  run->holds.remove_all(seat);
  run_bytes_ += run->holds.memory_bytes();
  prune_locked(run);
}

void RunTree::prune(Run* run) {
  const std::lock_guard guard(lock_);
  prune_locked(run);
}

void RunTree::unlink(Run* run) {
  const auto fork = fork_at(run->parent, run->parent_offset);
  if (--fork->branches == 0) run->parent->forks.erase(fork);
  if (run->parent->newest_branch == run) run->parent->newest_branch = nullptr;
  branches_.erase(BranchKey{run->parent, run->first, run->parent_offset});
  shrink_if_sparse(branches_);
  run_bytes_ -= bytes_per_run + run->capacity * sizeof(LocalHash) + run->holds.memory_bytes();
  std::free(run->locals);
  delete run;
}

void RunTree::prune_locked(Run* run) {
  while (run != &root_) {
    std::uint32_t needed = run->forks.empty() ? 0 : run->forks.back().offset;
    for (const Hold& hold : run->holds.all()) {
      if (needed == run->size) return;
      needed = std::max(needed, hold.end);
    }
    if (needed > 0) {
      run->size = needed;
      if (run->capacity > needed + needed / 4 + 8) reallocate(run, needed);
      return;
    }
    const Place from{run->parent, run->parent_offset};
    unlink(run);
    if (from.offset < from.run->size) return;
    run = from.run;
  }
}

std::size_t RunTree::memory_bytes() const {
  return run_bytes_ + memory_of(branches_) + occupants_.capacity() * sizeof(Occupant);
}

}  // namespace kvatlas
