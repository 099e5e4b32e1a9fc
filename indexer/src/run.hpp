// A node of the prefix tree (run_tree.hpp): a flat array of consecutive blocks, with its holders and its branches.
//
// Short prompts that branch often make a run for every few blocks, so a run is kept small. Its blocks follow it in the
// same piece of memory, unless they have outgrown that.
#pragma once

#include "holds.hpp"

namespace kvatlas {

struct Run;

/// The runs that branch off one run. Lookups may call find() and first() at any time.
///
/// A conversation is a chain of runs with one branch each, so one is kept in place. The others are in a hash table.
class Branches {
 public:
  /// The branch that leaves `run`, which owns these, at `offset` and starts with the block `local`.
  Run* find(const Run& run, std::uint32_t offset, LocalHash local, const Arena& arena) const;
  Arena::Ref first() const { return first_.load(std::memory_order_acquire); }

  void add(std::uint32_t offset, const Run& branch, TreeMemory& memory);
  void remove(std::uint32_t offset, const Run& branch, TreeMemory& memory);
  /// The greatest offset at which a branch leaves `run`; 0 if there is none.
  std::uint32_t last_offset(const Run& run, const Arena& arena) const;

 private:
  class Table;

  /// Replaces the table with one that suits this many branches.
  void rebuild(std::uint32_t count, TreeMemory& memory);

  std::atomic<Arena::Ref> first_{};
  std::atomic<Arena::Ref> table_{};
};

struct Run {
  /// A longer chain continues in a branch. This limit lets a page of names (name_table.hpp) fit in one cache line.
  static constexpr std::uint32_t max_blocks = 2048;

  /// To read them beside the writer, load `size` first.
  LocalHash* locals(const Arena& arena) const {
    const Arena::Ref moved = moved_locals.load(std::memory_order_acquire);
    return moved == Arena::Ref::none ? reinterpret_cast<LocalHash*>(const_cast<Run*>(this) + 1)
                                     : arena.at<LocalHash>(moved);
  }

  Holds holds;
  Branches branches;
  std::atomic<Arena::Ref> moved_locals{};
  /// The run that lies four first branches below it. It may have been freed, so it is only for prefetching.
  std::atomic<Arena::Ref> later_run{};
  /// The tree's clock when a store or a lookup last came through. Never earlier than that of a run below it.
  mutable std::atomic<std::uint32_t> used{0};
  /// How many blocks come before this run's first.
  std::uint32_t depth = 0;
  /// None stands for the root.
  Arena::Ref parent{};
  /// It grows after the blocks have been written.
  std::atomic<std::uint16_t> size{0};

  // Only the writer reads these.
  std::uint16_t capacity : 14 = 0;
  /// A lookup may still be reading the blocks that were cut off, so the run never grows again.
  std::uint16_t was_cut : 1 = 0;
  std::uint16_t starts_with_resume_point : 1 = 0;
};

/// The point before a run's block at `offset`, which is also the point after the one at offset - 1.
struct Place {
  Run* run;
  std::uint32_t offset;
  friend bool operator==(const Place&, const Place&) = default;
};

/// The blocks of a run at offsets [begin, end).
struct Stretch {
  Hold held_by(Holder holder) const {
    return {holder, static_cast<std::uint16_t>(begin), static_cast<std::uint16_t>(end)};
  }

  Run* run = nullptr;
  std::uint32_t begin = 0;
  std::uint32_t end = 0;
};

}  // namespace kvatlas
