// The prefix tree of an index. Its blocks are identified by their local hashes, and stored in runs.
//
// A run is a flat array of consecutive blocks, so a lookup pays a cache miss for each branch and not for each block.
// Runs never split: a branch hangs off (run, offset), and so the place of a held block never changes.
//
// Invariants: a run is exactly as long as its furthest hold or branch needs, and is freed when it needs no block. A
// resume point (events/resume_point.hpp) at the end of a chain starts a run of its own, so it never interrupts a
// prompt's.
//
// match() may be called from any thread at any time, and does not wait for events to be applied: tree_memory.hpp says
// how. Every other method is for the one writer.
#pragma once

#include <kvatlas/events/resume_point.hpp>
#include <kvatlas/indexer/index.hpp>

#include "run.hpp"

namespace kvatlas {

class RunTree {
 public:
  /// What lookups need to know about a source.
  struct SourceEntry {
    SourceId id{};
    bool visible = false;
    std::array<bool, tier_count> needs_resume_points{};
    std::array<std::uint32_t, tier_count> group_blocks{1, 1, 1};

    bool is_hybrid() const { return needs_resume_points[0] || needs_resume_points[1] || needs_resume_points[2]; }
  };

  /// Returns whether some source holds all of `hashes`, so that more of them could lengthen a match.
  bool match(std::span<const LocalHash> hashes, std::vector<Match>& matches) const;

  /// A new slot is invisible to lookups. A slot must hold nothing when it is freed.
  SourceSlot take_slot();
  void free_slot(SourceSlot slot);
  /// Shows the source to lookups in slot `to` and hides slot `from`, in one step. They may be the same slot.
  void move_source(SourceSlot from, SourceSlot to, const SourceEntry& entry);

  TreeMemory& memory() { return memory_; }
  const Arena& arena() const { return memory_.arena; }
  Place root() { return {&root_, 0}; }

  /// Walks from `place` along `blocks`, and returns the stretch of one run that holds the first one or more of them.
  /// If the tree lacks them they are added, and the caller must then hold the whole stretch or call prune().
  Stretch follow(Place place, std::span<const StoredBlock> blocks);
  void hold(Holder holder, Stretch stretch);
  /// These may free the run.
  void release(Holder holder, Stretch stretch);
  void release_all(SourceSlot slot, Run* run);
  void prune(Run* run);

  std::size_t memory_bytes() const { return memory_.live_bytes() + sources_.capacity() * sizeof(SourceEntry); }

 private:
  Run* parent_of(const Run& run) { return run.parent == Arena::Ref::none ? &root_ : arena().at<Run>(run.parent); }
  Stretch append(Run& run, std::span<const StoredBlock> blocks);
  Stretch add_branch(Place place, std::span<const StoredBlock> blocks);
  void leave_hint(Run& run);
  void reserve(Run& run, std::uint32_t blocks);
  void cut(Run& run, std::uint32_t blocks);
  void free(Run& run);
  void mark_used(Run* run, std::uint32_t blocks);

  TreeMemory memory_;

  alignas(64) Run root_;  // it has no blocks, only branches
  std::vector<SourceEntry> sources_;
  std::uint32_t hybrid_sources_ = 0;
  // It ticks once in many stored blocks, so that lookups seldom have to write a run's time.
  std::atomic<std::uint32_t> clock_{1};

  alignas(64) std::vector<SourceSlot> free_slots_;
  std::uint64_t blocks_since_tick_ = 0;
};

}  // namespace kvatlas
