// A block of a window or recurrent cache group is stored as a child of the chain's block in which it ends. It has no
// tokens of its own, so its local hash is a tag that names its group. Tags are stored on disk: see docs/tiers.md.
#pragma once

#include <kvatlas/events/types.hpp>

#include <optional>

namespace kvatlas::blockmgr {

struct GroupTag {
  /// Below 256.
  std::uint32_t group = 0;
  /// How many tokens before its parent's end the block ends. Below 2^20.
  std::uint32_t shortfall = 0;

  LocalHash local_hash() const { return LocalHash{mark << 28 | std::uint64_t{group} << 20 | shortfall}; }

  static std::optional<GroupTag> of(LocalHash local) {
    const auto bits = static_cast<std::uint64_t>(local);
    if (bits >> 28 != mark) return std::nullopt;
    return GroupTag{static_cast<std::uint32_t>(bits >> 20 & 0xFF), static_cast<std::uint32_t>(bits & 0xFFFFF)};
  }

  static constexpr std::uint64_t mark = 0x6B7667727;
};

}  // namespace kvatlas::blockmgr
