// The prefix tree of an index. Its blocks are identified by their local hashes, and stored in runs.
//
// A run is a flat array of consecutive blocks, so a lookup pays a cache miss for each branch and not for each block.
// Runs never split: a branch hangs off (run, offset), and so the place of a held block never changes.
//
// Invariants: a run is exactly as long as its furthest hold or branch needs, and is freed when it needs no block. A
// resume point (events/resume_point.hpp) at the end of a chain starts a run of its own, so it never interrupts a
// prompt's.
//
// match() may be called from any thread at any time. Every other method is for the one writer, which reads freely and
// takes the lock only to change what lookups read.
#pragma once

#include <tsl/robin_set.h>

#include <kvatlas/events/resume_point.hpp>
#include <kvatlas/indexer/index.hpp>

#include "arena.hpp"
#include "events/mix.hpp"
#include "holds.hpp"
#include "read_mostly_lock.hpp"

namespace kvatlas {

struct alignas(Arena::line_bytes) Run {
  /// This limit lets an offset fit in 16 bits. A longer chain continues in a branch.
  static constexpr std::uint32_t max_blocks = 1U << 16;
  static_assert(max_blocks * sizeof(LocalHash) <= Arena::max_piece_bytes);

  struct Fork {
    std::uint32_t offset;
    std::uint32_t branches;
  };

  bool starts_with_resume_point() const { return first == resume_hash; }

  // What a lookup reads comes first.
  LocalHash* locals = nullptr;
  /// It grows without the lock, after the blocks have been written.
  std::atomic<std::uint32_t> size{0};
  /// The tree's clock when a store or a lookup last came through. Never earlier than that of a run below it.
  mutable std::atomic<std::uint32_t> used{0};
  /// A recent branch, if it is still there. A conversation's next turn goes that way.
  Run* newest_branch = nullptr;
  Run* parent = nullptr;
  LocalHash first{};
  std::uint32_t parent_offset = 0;
  /// Bit n is set if some fork's offset is n modulo 32, and may stay set after it has gone.
  std::uint32_t fork_bits = 0;
  /// Only for prefetching, since they may have been freed: the newest run two levels below, and its blocks.
  const Run* later_run = nullptr;
  const LocalHash* later_locals = nullptr;
  Holds holds;

  /// How many blocks come before this run's first.
  std::uint32_t depth = 0;
  std::uint32_t capacity = 0;
  boost::container::small_vector<Fork, 2> forks;  // by offset
};

/// The point before a run's block at `offset`, which is also the point after the one at offset - 1.
struct Place {
  Run* run;
  std::uint32_t offset;

  friend bool operator==(const Place&, const Place&) = default;
};

/// The blocks of a run at offsets [begin, end).
struct Stretch {
  Run* run = nullptr;
  std::uint32_t begin = 0;
  std::uint32_t end = 0;
};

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

  Arena& arena() { return arena_; }
  Place root() { return {&root_, 0}; }

  /// Walks from `place` along `blocks`, and returns the stretch of one run that holds the first one or more of them.
  /// If the tree lacks them they are added, and the caller must then hold the whole stretch or call prune().
  Stretch follow(Place place, std::span<const StoredBlock> blocks);

  void hold(Holder holder, Stretch stretch);
  /// These may free the run.
  void release(Holder holder, Stretch stretch);
  void release_all(SourceSlot slot, Run* run);
  void prune(Run* run);

  std::size_t memory_bytes() const;

 private:
  /// Identifies a branch by the place that it leaves its parent, and by its first block.
  struct BranchKey {
    BranchKey(const Run* parent, std::uint32_t offset, LocalHash first)
        : parent(parent), offset(offset), first(first) {}
    BranchKey(const Run* run) : BranchKey(run->parent, run->parent_offset, run->first) {}
    friend bool operator==(const BranchKey&, const BranchKey&) = default;

    const Run* parent;
    std::uint32_t offset;
    LocalHash first;
  };
  struct BranchHash {
    std::size_t operator()(const BranchKey& key) const {
      return mix(static_cast<std::uint64_t>(key.first) +
                 mix(reinterpret_cast<std::uintptr_t>(key.parent) + key.offset));
    }
  };
  struct BranchEqual {
    using is_transparent = void;
    bool operator()(const BranchKey& a, const BranchKey& b) const { return a == b; }
  };

  Run* branch(const Run* run, std::uint32_t offset, LocalHash local) const {
    Run* const likely = run->newest_branch;
    if (likely != nullptr && likely->parent_offset == offset && likely->first == local) return likely;
    if ((run->fork_bits >> offset % 32 & 1) == 0) return nullptr;
    const auto found = branches_.find(BranchKey(run, offset, local));
    return found == branches_.end() ? nullptr : *found;
  }

  Stretch append(Run* run, std::span<const StoredBlock> blocks);
  Stretch add_branch(Place place, std::span<const StoredBlock> blocks);
  void reserve(Run* run, std::uint32_t blocks);
  void trim(Run* run, std::uint32_t blocks);
  void unlink(Run* run);
  template <typename Change>
  void change_holds(Run* run, Change change);
  void mark_used(Run* run, std::uint32_t blocks);

  mutable ReadMostlyLock lock_;
  Run root_;  // it has no blocks, only branches
  // Each slot keeps part of its hash, so that only the right run is read.
  tsl::robin_set<Run*, BranchHash, BranchEqual, std::allocator<Run*>, true> branches_;
  std::vector<SourceEntry> sources_;
  std::uint32_t hybrid_sources_ = 0;
  // It ticks once in many stored blocks, so that lookups seldom have to write a run's time.
  std::atomic<std::uint32_t> clock_{1};

  alignas(64) Arena arena_;
  std::vector<SourceSlot> free_slots_;
  std::uint64_t blocks_since_tick_ = 0;
  std::size_t run_bytes_ = 0;
};

}  // namespace kvatlas
