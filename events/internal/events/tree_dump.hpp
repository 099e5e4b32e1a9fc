#pragma once

#include <array>
#include <bit>

#include "events/event_batch.hpp"
#include "events/mix.hpp"

namespace kvatlas {

/// Writes a tree of blocks, parents first, as the events that build it from empty.
///
/// A cache may hold a block whose ancestors were evicted, but a store needs a parent to say which prefix it continues.
/// So evicted ancestors are stored under made-up names and removed again at the end. That way a snapshot consists of
/// ordinary events.
class TreeDump {
 public:
  explicit TreeDump(EventBatch& events) : events_(events) {}

  /// Bit n of `tiers` says that tier n holds the block. At least one is set.
  void add_held(std::optional<BlockName> parent, StoredBlock block, unsigned tiers) {
    events_.stored(static_cast<Tier>(std::countr_zero(tiers)), parent, {&block, 1});
    while ((tiers &= tiers - 1) != 0) also_in_[std::countr_zero(tiers)].push_back(block.name);
  }

  /// Returns the name that its children give as their parent.
  BlockName add_evicted(std::optional<BlockName> parent, LocalHash local) {
    const BlockName name = evicted_.emplace_back(BlockName{mix(mix(evicted_.size()))});
    add_held(parent, {name, local}, 1);
    return name;
  }

  void finish() {
    for (std::size_t tier = 0; tier < tier_count; ++tier) {
      events_.stored_by_name(static_cast<Tier>(tier), also_in_[tier]);
    }
    events_.removed(Tier::device, evicted_);
  }

 private:
  EventBatch& events_;
  std::array<std::vector<BlockName>, tier_count> also_in_;
  std::vector<BlockName> evicted_;
};

}  // namespace kvatlas
