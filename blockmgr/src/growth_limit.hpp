// Decides what a disk tier does when its disk has no room for the slots that it has not used yet. It reads no clock and
// is not thread-safe.
//
// At first the tier keeps every block that it has and stores no more, since room may soon be made. If the shortage
// lasts, the unused slots are taken out of the pool. The tier is then a smaller one, in which new blocks replace the
// least recently used. The slots are put back now and then, to see whether there is room again.
#pragma once

#include <algorithm>
#include <optional>
#include <utility>

#include "base/time.hpp"
#include "block_pool.hpp"

namespace kvatlas::blockmgr {

class GrowthLimit {
 public:
  /// How long a shortage lasts before the slots are taken out, and how long they then stay out.
  static constexpr Duration patience = std::chrono::minutes(1);
  /// A shortage is over once nothing has been refused for this long.
  static constexpr Duration over_after = std::chrono::minutes(10);

  /// A copy found no room for slot `lowest`, which is free again. A pool uses its slots in ascending order.
  void refused(BlockId lowest, BlockPool& pool, Time now) {
    if (!short_since_ || now - last_refusal_ > over_after) short_since_ = now;
    last_refusal_ = now;
    if (now - *short_since_ >= patience) pool.take_free_from(lowest, set_aside_);
  }

  /// Call it whenever a copy to the disk has ended.
  void tick(BlockPool& pool, Time now) {
    // A tier with no slot at all would make no more copies, and so would never be called again.
    if (set_aside_.empty() || (now - last_refusal_ < patience && pool.available() > 0)) return;
    std::ranges::sort(set_aside_, std::greater());
    for (const BlockId slot : std::exchange(set_aside_, {})) pool.give_back(slot);
  }

 private:
  std::optional<Time> short_since_;
  Time last_refusal_;
  std::vector<BlockId> set_aside_;
};

}  // namespace kvatlas::blockmgr
