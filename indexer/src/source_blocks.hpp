// The blocks that one source holds. It translates the source's events, which refer to blocks by name, into holds on the
// shared tree. The caller must hold the index's writer mutex.
#pragma once

#include "events/flat_map.hpp"
#include "events/resolver.hpp"
#include "name_table.hpp"
#include "run_tree.hpp"

namespace kvatlas {

class SourceBlocks final : public Resolver {
 public:
  /// Pages of lower warmth are forgotten first: the least recently used, and among those the deepest in the tree.
  using Warmth = std::uint64_t;

  SourceBlocks(RunTree& tree, Arena& name_arena, const SourceOptions& options)
      : Resolver(options.max_orphan_blocks, options.count_copies),
        tree_(tree),
        slot_(tree.take_slot()),
        names_(name_arena) {}
  ~SourceBlocks() override;
  SourceBlocks(const SourceBlocks&) = delete;
  SourceBlocks& operator=(const SourceBlocks&) = delete;

  SourceSlot slot() const { return slot_; }
  void dump(EventBatch& events) const override;
  /// Takes the quick half of a dump, and returns the slow half. That needs no mutex, as long as the tree's memory stays
  /// pinned from now on.
  std::function<void(EventBatch&)> begin_dump() const;
  std::size_t memory_bytes() const;
  /// How many of each tier's held blocks are resume points.
  const std::array<std::uint64_t, tier_count>& resume_points() const { return resume_points_; }

  /// Appends the warmth of each page.
  void list_warmth(std::vector<Warmth>& warmths) const;
  /// Forgets the pages that are no warmer than `limit`, and this share of the orphans.
  void forget_cold(Warmth limit, double orphan_share);
  std::uint64_t forgotten_blocks() const { return forgotten_blocks_; }

 private:
  using Storing = NameCursor<StoredBlock>;
  using Removing = NameCursor<BlockName>;

  struct Spot {
    const Run* run;
    std::uint32_t offset;
    Tier tier;

    std::size_t hash() const { return mix(mix(reinterpret_cast<std::uintptr_t>(run)) + offset); }
    friend bool operator==(const Spot&, const Spot&) = default;
  };

  std::optional<LocalHash> local_of(BlockName name) const override;
  bool prepare(std::optional<BlockName> parent, std::span<const StoredBlock> blocks) const override;
  std::size_t attach(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override;
  void hold(Tier tier, std::span<const BlockName> names) override;
  void release(Tier tier, std::span<const BlockName> names) override;
  void release_all() override;

  Place place_of(const NameTable::Found& found) const {
    return {tree_.arena().at<Run>(found.page->run), found.page->offset + found.index};
  }
  bool is_latest(BlockName name) const {
    return latest_ && latest_.page->names[latest_.index] == name && (latest_.page->used() >> latest_.index & 1) != 0;
  }
  NameTable::Found find_parent(BlockName name) const { return is_latest(name) ? latest_ : latest_ = names_.find(name); }
  bool name_stretch(Tier tier, Stretch stretch, Storing& storing);
  unsigned fill_page(Tier tier, Place place, const Storing& storing, std::size_t end);
  Stretch release_from_page(Tier tier, const NameTable::Found& found, const Removing& removing);
  void hold_found(Tier tier, const NameTable::Found& found, Stretch& pending);
  void hold_stretch(Tier tier, Stretch stretch);
  void release_stretch(Tier tier, Stretch stretch);
  std::vector<Run*> held_runs() const;

  RunTree& tree_;
  SourceSlot slot_;
  NameTable names_;
  /// The name that was last stored or found as a parent. The next store usually continues it.
  mutable NameTable::Found latest_;
  /// For a block that the source holds under several names, the number of names beyond the first.
  FlatMap<Spot, std::uint32_t> aliases_;
  std::array<std::uint64_t, tier_count> resume_points_{};
  std::uint64_t forgotten_blocks_ = 0;
};

}  // namespace kvatlas
