// Records which sources hold which blocks of one run (run.hpp), in each tier. Lookups may call all() at any time.
#pragma once

#include <kvatlas/events/types.hpp>

#include <bit>
#include <span>

#include "tree_memory.hpp"

namespace kvatlas {

/// A source's position in one tree's table of sources. It is reused after the source has left.
enum class SourceSlot : std::uint32_t {};

/// One tier of one source. Holders sort by slot, then tier.
enum class Holder : std::uint32_t {};

constexpr Holder holder_of(SourceSlot slot, Tier tier) {
  return Holder{static_cast<std::uint32_t>(slot) << 2 | static_cast<std::uint32_t>(tier)};
}
constexpr SourceSlot slot_of(Holder holder) { return SourceSlot{static_cast<std::uint32_t>(holder) >> 2}; }
constexpr Tier tier_of(Holder holder) { return static_cast<Tier>(static_cast<std::uint32_t>(holder) & 3); }

/// The blocks at offsets [begin, end).
struct alignas(8) Hold {
  Holder holder;
  std::uint16_t begin;
  std::uint16_t end;
};

/// Sorted by holder, then offset. One holder's stretches neither overlap nor touch, so it usually has one.
///
/// Most runs have a single hold, which is kept in place. Several are kept in a list, which each change replaces.
class Holds {
 public:
  /// A single hold is copied to `only`.
  std::span<const Hold> all(const Arena& arena, Hold& only) const {
    const Word word = word_.load(std::memory_order_acquire);
    if ((word.count & is_list) != 0) return {arena.at<Hold>(word.list), word.count & ~is_list};
    only = std::bit_cast<Hold>(word);
    return {&only, 1};
  }

  void add(Hold hold, TreeMemory& memory);
  /// The holder must hold the whole stretch.
  void remove(Hold hold, TreeMemory& memory);
  void remove_all(SourceSlot slot, TreeMemory& memory);
  bool overlaps(Hold hold, const Arena& arena) const;

 private:
  /// The bits of a Hold, unless `count` has this one, which no Holder has.
  static constexpr std::uint32_t is_list = 1U << 31;
  struct alignas(8) Word {
    std::uint32_t count;
    Arena::Ref list;
  };

  /// Puts `with` in the place of old[first, last).
  void splice(std::span<const Hold> old, std::size_t first, std::size_t last, std::span<const Hold> with,
              TreeMemory& memory);

  std::atomic<Word> word_{Word{is_list, Arena::Ref::none}};
};

}  // namespace kvatlas
