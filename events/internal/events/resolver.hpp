// Applies events to a set of blocks. The publisher's mirror and the router's index both derive from it, so that they
// agree on what each event means. It is not thread-safe.
//
// An engine may announce a block twice, before its parent, or by its name alone. This class counts the copies and holds
// the orphans. A subclass then only has to record which blocks are in which tier, and under which parent.
#pragma once

#include "events/event_batch.hpp"
#include "events/orphans.hpp"

namespace kvatlas {

class Resolver : public EventSink {
 public:
  struct Totals {
    std::uint64_t stored_blocks = 0;
    std::uint64_t removed_blocks = 0;
    std::uint64_t clears = 0;
    std::uint64_t orphaned_blocks = 0;
    std::uint64_t unknown_names = 0;
    std::uint64_t refused_stores = 0;
  };

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) final;
  void stored_by_name(Tier tier, std::span<const BlockName> names) final;
  void removed(Tier tier, std::span<const BlockName> names) final;
  void cleared() final;
  void cleared_tier(Tier tier) final;

  /// Removes blocks from the tier, however many copies of them were announced. It does not count as an event.
  void forget(Tier tier, std::span<const BlockName> names);
  /// Drops the orphan of this name, if there is one, and every orphan that descends from the name.
  void drop_orphans_from(BlockName name);

  /// Whether some tier holds the block. An orphan is not known yet.
  bool knows(BlockName name) const { return local_of(name).has_value(); }
  /// Appends the events that bring an empty resolver to this state, copies and orphans included. Parents come first.
  virtual void dump(EventBatch& events) const = 0;
  const Totals& totals() const { return totals_; }
  const Orphans& orphans() const { return orphans_; }
  const std::array<std::uint64_t, tier_count>& held_blocks() const { return held_blocks_; }
  std::uint64_t digest() const { return digest_; }

 protected:
  Resolver(std::size_t max_orphan_blocks, bool count_copies)
      : orphans_(max_orphan_blocks, count_copies), count_copies_(count_copies) {}

  /// Returns the local hash of the named block, or nothing if no tier holds it.
  virtual std::optional<LocalHash> local_of(BlockName name) const = 0;
  /// Returns whether the chain can be attached now: it has no parent, or the parent is known. A subclass may also
  /// prefetch the memory that attach() will need.
  virtual bool prepare(std::optional<BlockName> parent, std::span<const StoredBlock> /*blocks*/) const {
    return !parent || local_of(*parent);
  }
  /// Adds a chain under a known parent, and returns how many blocks it added. It must stop before a name that is
  /// already known under another prefix, and call stored_again() for each block that the tier already held.
  virtual std::size_t attach(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) = 0;
  /// Adds known blocks to the tier. It must call stored_again() for those that the tier already held, and
  /// stored_unknown() for unknown names.
  virtual void hold(Tier tier, std::span<const BlockName> names) = 0;
  /// Removes blocks from the tier. It must call removed_unknown() for those that the tier does not hold.
  virtual void release(Tier tier, std::span<const BlockName> names) = 0;
  virtual void release_all() = 0;

  void stored_again(Tier tier, BlockName name);
  void stored_unknown(Tier tier, BlockName name);
  void removed_unknown(Tier tier, BlockName name);

  /// A subclass reports each change of its set here, with the sum of the blocks' digests.
  void gained(Tier tier, std::uint64_t blocks, std::uint64_t digest) {
    held_blocks_[static_cast<std::size_t>(tier)] += blocks;
    digest_ += digest;
  }
  void lost(Tier tier, std::uint64_t blocks, std::uint64_t digest) { gained(tier, -blocks, -digest); }

  void forget_orphans(double share);
  /// Appends the events that a dump needs besides the subclass's blocks: duplicate copies and orphans.
  void dump_unresolved(EventBatch& events) const;
  std::size_t unresolved_bytes() const;

 private:
  std::span<const StoredBlock> wait_for_parent(Tier tier, BlockName parent, std::span<const StoredBlock> blocks);
  void hold_copies(const Orphans::Block& orphan);
  void adopt_orphans(std::span<const StoredBlock> parents);
  void check_survivor(Tier tier, BlockName stored);

  Orphans orphans_;
  bool count_copies_;
  std::array<FlatMap<BlockName, std::uint32_t>, tier_count> further_copies_;
  /// What the lower tiers held when the device was last cleared. vLLM announces a reset of the device and a reset of
  /// every tier alike, so only later events tell them apart: a tier that removes one of these blocks has kept them, and
  /// one that stores one again has not.
  std::array<FlatSet<BlockName>, tier_count> survivors_;
  Totals totals_;
  std::array<std::uint64_t, tier_count> held_blocks_{};
  std::uint64_t digest_ = 0;
};

}  // namespace kvatlas
