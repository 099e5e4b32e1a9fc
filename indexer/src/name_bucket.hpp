// One cache line of a NameTable's hash table.
#pragma once

#include <kvatlas/events/types.hpp>

#include <algorithm>
#include <array>

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace kvatlas {

/// The parts of a name's hash.
struct NameHash {
  NameHash() = default;
  explicit NameHash(BlockName name) {
    const auto bits = static_cast<std::uint64_t>(name);
    value = (bits ^ bits >> 32) * 0x9e3779b97f4a7c15U;
  }

  std::size_t home(std::size_t buckets) const { return (value >> 32) * buckets >> 32; }
  /// Never 0.
  std::uint8_t tag() const { return std::max<std::uint8_t>(static_cast<std::uint8_t>(value >> 24), 1); }
  /// Turns a page's number into the entry for it, and back. The entry of another name then seldom yields a page that
  /// exists, which spares most needless looks at one.
  std::uint32_t toggle(std::uint32_t number) const { return (number ^ static_cast<std::uint32_t>(value)) & 0xffffff; }

  std::uint64_t value;
};

class alignas(64) NameBucket {
 public:
  static constexpr unsigned size = 15;

  /// A bit for each slot with this tag.
  unsigned slots_with(std::uint8_t tag) const {
#if defined(__SSE2__)
    const __m128i all = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
    return _mm_movemask_epi8(_mm_cmpeq_epi8(all, _mm_set1_epi32(static_cast<int>(tag * 0x01010101U)))) & 0x7fff;
#else
    unsigned slots = 0;
    for (unsigned slot = 0; slot < size; ++slot) slots |= unsigned{tags_[slot] == Byte{tag}} << slot;
    return slots;
#endif
  }
  unsigned empty_slots() const { return slots_with(0); }

  std::uint32_t entry(unsigned slot) const {
    return entries_low_[slot] | static_cast<std::uint32_t>(entries_high_[slot]) << 16;
  }
  void fill(unsigned slot, std::uint8_t tag, std::uint32_t entry) {
    tags_[slot] = Byte{tag};
    entries_low_[slot] = static_cast<std::uint16_t>(entry);
    entries_high_[slot] = static_cast<Byte>(entry >> 16);
  }
  void clear(unsigned slot) { tags_[slot] = Byte{0}; }

  /// Whether a name with this tag may have passed over the bucket because it was full.
  bool overflowed(std::uint8_t tag) const { return overflows_[tag % overflows_.size()] != Byte{0}; }
  /// A count that has reached its limit stays there.
  void count_overflow(std::uint8_t tag, int change) {
    Byte& count = overflows_[tag % overflows_.size()];
    if (count != Byte{255}) count = static_cast<Byte>(static_cast<int>(count) + change);
  }

 private:
  // Not a character type, so that the compiler knows that writing one changes nothing else.
  enum class Byte : std::uint8_t {};

  std::array<Byte, size> tags_;
  std::array<Byte, size> entries_high_;
  std::array<Byte, 4> overflows_;
  std::array<std::uint16_t, size> entries_low_;
};

}  // namespace kvatlas
