// What events mean, stated once for the publisher's mirror and for the index.
//
// A feed may announce a block twice, before its parent, or by name alone. This class turns that into changes of a
// plain set of (name, place, tier), which a subclass keeps in whatever structure suits it.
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

  const Totals& totals() const { return totals_; }
  const Orphans& orphans() const { return orphans_; }
  const std::array<std::uint64_t, tier_count>& held_blocks() const { return held_blocks_; }
  std::uint64_t digest() const { return digest_; }

 protected:
  Resolver(std::size_t max_orphan_blocks, bool count_copies)
      : orphans_(max_orphan_blocks, count_copies), count_copies_(count_copies) {}

  /// The local hash of a name that some tier holds.
  virtual std::optional<LocalHash> local_of(BlockName name) const = 0;
  /// Whether a chain's parent is known, if it has one. A subclass may start to fetch what attach() will need.
  virtual bool prepare(std::optional<BlockName> parent, std::span<const StoredBlock> /*blocks*/) const {
    return !parent || local_of(*parent);
  }
  /// Holds a chain under a known parent. It stops before a name that is known in another place, and returns how many
  /// blocks it took. It calls stored_again() for those that the tier already held.
  virtual std::size_t attach(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) = 0;
  /// Holds known names. It calls stored_again() likewise, and stored_unknown() for the others.
  virtual void hold(Tier tier, std::span<const BlockName> names) = 0;
  /// Lets names go. It calls removed_unknown() for those that the tier does not hold.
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

  /// Lets held names go however many copies they have.
  void forget(Tier tier, std::span<const BlockName> names);
  void forget_orphans(double share);
  /// What a dump needs besides the set: further copies, and the orphans.
  void dump_unresolved(EventBatch& events) const;
  std::size_t unresolved_bytes() const;

 private:
  std::span<const StoredBlock> wait_for_parent(Tier tier, BlockName parent, std::span<const StoredBlock> blocks);
  void hold_copies(const Orphans::Block& orphan);
  void adopt_orphans(std::span<const StoredBlock> parents);

  Orphans orphans_;
  bool count_copies_;
  std::array<FlatMap<BlockName, std::uint32_t>, tier_count> further_copies_;
  Totals totals_;
  std::array<std::uint64_t, tier_count> held_blocks_{};
  std::uint64_t digest_ = 0;
};

}  // namespace kvatlas
