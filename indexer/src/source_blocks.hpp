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

  SourceBlocks(RunTree& tree, const SourceOptions& options)
      : Resolver(options.max_orphan_blocks, options.count_copies),
        tree_(tree),
        slot_(tree.take_slot()),
        names_(tree.arena()) {}
  ~SourceBlocks() override;
  SourceBlocks(const SourceBlocks&) = delete;
  SourceBlocks& operator=(const SourceBlocks&) = delete;

  SourceSlot slot() const { return slot_; }
  void dump(EventBatch& events) const override;
  std::size_t memory_bytes() const;
  /// How many of each tier's held blocks are resume points.
  const std::array<std::uint64_t, tier_count>& resume_points() const { return resume_points_; }

  /// Appends the warmth of each page.
  void list_warmth(std::vector<Warmth>& warmths) const;
  /// Forgets the pages that are no warmer than `limit`, and this share of the orphans.
  void forget_cold(Warmth limit, double orphan_share);
  std::uint64_t forgotten_blocks() const { return forgotten_blocks_; }

 private:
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

  std::size_t name_stretch(Tier tier, Stretch stretch, std::span<const StoredBlock> blocks, NameTable::Found& last);
  void hold_found(Tier tier, const NameTable::Found& found, Stretch& pending);
  void hold_stretch(Tier tier, Stretch stretch);
  void release_stretch(Tier tier, Stretch stretch);
  std::vector<Run*> held_runs() const;

  RunTree& tree_;
  SourceSlot slot_;
  NameTable names_;
  /// For a block that the source holds under several names, the number of names beyond the first.
  FlatMap<Spot, std::uint32_t> aliases_;
  std::array<std::uint64_t, tier_count> resume_points_{};
  std::uint64_t forgotten_blocks_ = 0;
};

}  // namespace kvatlas
