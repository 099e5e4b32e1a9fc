// Records which sources hold which blocks of one run (run_tree.hpp), in each tier. The tree's lock guards it.
#pragma once

#include <kvatlas/events/types.hpp>

#include <boost/container/small_vector.hpp>
#include <span>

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
struct Hold {
  Holder holder;
  std::uint32_t begin;
  std::uint32_t end;
};

/// Sorted by holder, then offset. One holder's stretches neither overlap nor touch, so it usually has one.
class Holds {
 public:
  void add(Hold hold);
  /// The holder must hold the whole stretch.
  void remove(Hold hold);
  void remove_all(SourceSlot slot);

  bool overlaps(Hold hold) const;
  std::span<const Hold> all() const { return {holds_.data(), holds_.size()}; }
  /// The memory that it has allocated, without the object itself.
  std::size_t memory_bytes() const { return holds_.capacity() > held_inline ? holds_.capacity() * sizeof(Hold) : 0; }

 private:
  /// The holder's first stretch that ends at or after `offset`, or where one would go.
  std::size_t position(Holder holder, std::uint32_t offset) const;
  void erase(std::size_t first, std::size_t last);

  static constexpr std::size_t held_inline = 4;
  boost::container::small_vector<Hold, held_inline> holds_;
};

}  // namespace kvatlas
