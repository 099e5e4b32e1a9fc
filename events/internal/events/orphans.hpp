#pragma once

#include <kvatlas/events/event_sink.hpp>

#include <array>
#include <list>
#include <vector>

#include "events/flat_map.hpp"

namespace kvatlas {

/// Holds blocks whose parent has not been announced yet. Beyond `max_blocks`, the oldest are dropped. It is not
/// thread-safe.
class Orphans {
 public:
  struct Block {
    StoredBlock block;
    BlockName parent;
    std::array<std::uint32_t, tier_count> copies{};
  };

  Orphans(std::size_t max_blocks, bool count_copies) : max_blocks_(max_blocks), count_copies_(count_copies) {}

  /// Returns false if the block is its own parent, or if a different block already waits under its name.
  bool add(Tier tier, BlockName parent, StoredBlock block);
  /// These return false if no block of this name waits.
  bool add_by_name(Tier tier, BlockName name);
  bool remove(Tier tier, BlockName name);

  /// Null if no block of this name waits.
  const Block* find(BlockName name) const;
  /// The names of the blocks that wait for this parent.
  std::vector<BlockName> children_of(BlockName parent) const;

  /// Takes out the block of this name, or one that waits for this parent.
  std::optional<Block> take(BlockName name);
  std::optional<Block> take_child(BlockName parent);

  void drop_oldest(std::size_t count);
  void clear();
  void dump(EventSink& sink) const;

  bool empty() const { return by_age_.empty(); }
  std::size_t size() const { return by_age_.size(); }
  std::uint64_t dropped() const { return dropped_; }
  std::size_t memory_bytes() const;

 private:
  // The blocks that wait for one parent form a list, so that any of them can leave at once.
  struct Entry : Block {
    Entry* older_sibling = nullptr;
    Entry* newer_sibling = nullptr;
  };

  void add_copy(Entry& entry, Tier tier) const;

  std::size_t max_blocks_;
  bool count_copies_;
  std::uint64_t dropped_ = 0;
  std::list<Entry> by_age_;
  FlatMap<BlockName, std::list<Entry>::iterator> by_name_;
  FlatMap<BlockName, Entry*> newest_child_;
};

}  // namespace kvatlas
