// Remembers which blocks were used lately, in fixed memory, so that blocks that are used only once stay off the disk.
// Each hash has one bucket, which forgets its oldest entry. A forgotten block merely needs one more use to be written.
#pragma once

#include <kvatlas/events/types.hpp>

#include <algorithm>
#include <array>
#include <vector>

namespace kvatlas::blockmgr {

class UseFilter {
 public:
  /// Remembers about this many blocks, at 4 bytes each.
  explicit UseFilter(std::size_t blocks) : buckets_(blocks / Bucket().size() + 1) {}

  /// Notes a use, and says whether there was an earlier one.
  bool used_before(SequenceHash hash) {
    const std::uint64_t mixed = static_cast<std::uint64_t>(hash) * 0x9E3779B97F4A7C15ULL;
    Bucket& bucket = buckets_[(mixed >> 32) * buckets_.size() >> 32];
    const std::uint32_t mark = static_cast<std::uint32_t>(mixed ^ (mixed >> 29)) | 1U;
    if (std::ranges::find(bucket, mark) != bucket.end()) return true;
    std::shift_right(bucket.begin(), bucket.end(), 1);
    bucket.front() = mark;
    return false;
  }

 private:
  using Bucket = std::array<std::uint32_t, 8>;
  std::vector<Bucket> buckets_;
};

}  // namespace kvatlas::blockmgr
