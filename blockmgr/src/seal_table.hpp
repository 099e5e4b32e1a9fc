// The seals of one tier's blocks, and the way back from a seal to its block. It takes no memory until a block has a
// seal. It is not thread-safe.
#pragma once

#include <kvatlas/blockmgr/seal.hpp>

#include "events/flat_map.hpp"
#include "node_table.hpp"

namespace kvatlas::blockmgr {

class SealTable {
 public:
  explicit SealTable(std::uint32_t capacity) : capacity_(capacity) {}

  Seal of(BlockId block) const { return seals_.empty() ? Seal{} : seals_[static_cast<std::size_t>(block)]; }

  void set(BlockId block, Seal seal, SequenceHash hash) {
    if (!seal && seals_.empty()) return;
    seals_.resize(capacity_);
    const Seal old = std::exchange(seals_[static_cast<std::size_t>(block)], seal);
    if (const auto place = places_.find(old.words[0]); place != places_.end() && place->second.block == block) {
      places_.erase(place);
    }
    if (seal) places_.insert_or_assign(seal.words[0], Place{hash, block});
  }

  /// The hash of the last block that was given this seal. That block may have been evicted since.
  std::optional<SequenceHash> hash_of(Seal seal) const {
    const auto place = places_.find(seal.words[0]);
    return place == places_.end() ? std::nullopt : std::optional(place->second.hash);
  }

 private:
  struct Place {
    SequenceHash hash;
    BlockId block;
  };

  std::size_t capacity_;
  std::vector<Seal> seals_;
  FlatMap<std::uint64_t, Place> places_;
};

}  // namespace kvatlas::blockmgr
