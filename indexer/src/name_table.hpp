// Maps one source's block names to their places in the tree. The caller must hold the index's writer mutex.
//
// Every stored and removed block passes through here, so this is where the index spends its time and its memory.
// Names of neighbouring blocks sit side by side in pages, which share one place; a chain is written and read in order.
// The hash table then needs only five bytes for a name: a tag, and a handle into the pages. An operation touches one
// random cache line, which the caller can prefetch. docs/design.md compares it with a library table.
#pragma once

#include <array>
#include <bit>
#include <vector>

#include "arena.hpp"
#include "events/mix.hpp"
#include "prefetch.hpp"

#if defined(__SSE2__)
#include <emmintrin.h>
#endif

namespace kvatlas {

struct Run;

/// The names of up to 16 neighbouring blocks of a run.
struct NamePage {
  static constexpr unsigned size = 16;

  static constexpr std::uint64_t bit(Tier tier, unsigned index) {
    return std::uint64_t{1} << (static_cast<unsigned>(tier) * size + index);
  }
  /// Bit n says that tier n holds this name.
  unsigned tiers(unsigned index) const {
    const std::uint64_t bits = held >> index;
    return static_cast<unsigned>((bits & 1) | (bits >> (size - 1) & 2) | (bits >> (2 * size - 2) & 4));
  }
  /// Bit n says that some tier holds names[n].
  unsigned used() const { return static_cast<unsigned>((held | held >> size | held >> 2 * size) & 0xffff); }

  Run* run;
  /// A bit for each tier and name. The page is free when it is 0.
  std::uint64_t held : 48;
  /// The offset of names[0] in the run.
  std::uint64_t offset : 16;
  std::array<BlockName, size> names;
};

class NameTable {
 public:
  /// A page's number, and then 4 bits for the name in it.
  using Handle = std::uint32_t;

  /// The result of a search. It is valid until the table changes.
  struct Found {
    NamePage* page = nullptr;
    Handle handle = 0;
    std::size_t bucket = 0;
    unsigned slot = 0;

    unsigned index() const { return handle % NamePage::size; }
    explicit operator bool() const { return page != nullptr; }
  };

  explicit NameTable(Arena& arena) : arena_(arena) { rebuild(1); }
  ~NameTable();
  NameTable(const NameTable&) = delete;
  NameTable& operator=(const NameTable&) = delete;

  static std::uint64_t hash(BlockName name) { return mix(static_cast<std::uint64_t>(name)); }
  void prefetch(BlockName name) const { prefetch_line(&bucket(home(hash(name)))); }

  /// Prefetches the name's page. Call it a while after prefetch(), when the bucket is in the CPU's cache.
  void prefetch_page(BlockName name) const {
    const Bucket& line = bucket(home(hash(name)));
    const unsigned slots = line.slots_with(tag(hash(name)));
    if (slots == 0) return;
    prefetch_bytes(&page(line.handles[std::countr_zero(slots)] & ((1U << handle_bits) - 1)), sizeof(NamePage));
  }

  Found find(BlockName name, std::uint64_t hash) const {
    std::size_t at = home(hash);
    for (std::size_t probes = bucket_count_; probes > 0; --probes, at = next(at)) {
      const Bucket& line = bucket(at);
      for (unsigned slots = line.slots_with(tag(hash)); slots != 0; slots &= slots - 1) {
        const auto slot = static_cast<unsigned>(std::countr_zero(slots));
        const Handle handle = line.handles[slot] ^ check_bits(hash);
        if (handle >> handle_bits != 0) continue;
        NamePage& candidate = page(handle);
        if (candidate.names[handle % NamePage::size] == name) return {&candidate, handle, at, slot};
      }
      if (line.overflowed[overflow_class(hash)] == Byte{0}) [[likely]] {
        break;
      }
    }
    return {};
  }
  Found find(BlockName name) const { return find(name, hash(name)); }

  /// Makes room for this many more names. False if they might not all get a handle.
  bool reserve(std::size_t more) {
    if (page_count_ - free_pages_.size() + more > max_pages) return false;
    if (size_ + more > bucket_count_ * max_bucket_load) grow(size_ + more);
    return true;
  }

  /// The name must be absent, and room reserved.
  void insert(std::uint64_t hash, Handle handle) {
    std::size_t at = home(hash);
    unsigned empty = bucket(at).slots_with(0);
    while (empty == 0) [[unlikely]] {
      bucket(at).count_overflow(overflow_class(hash), 1);
      at = next(at);
      empty = bucket(at).slots_with(0);
    }
    const int slot = std::countr_zero(empty);
    Bucket& line = bucket(at);
    line.tags[slot] = Byte{tag(hash)};
    line.handles[slot] = handle | check_bits(hash);
    ++size_;
  }

  /// Erases a name that no tier holds any more, and frees its page if that was the last.
  void erase(const Found& found, std::uint64_t hash) {
    bucket(found.bucket).tags[found.slot] = Byte{0};
    for (std::size_t at = home(hash); at != found.bucket; at = next(at)) {
      bucket(at).count_overflow(overflow_class(hash), -1);
    }
    --size_;
    if (found.page->held == 0) free_pages_.push_back(found.handle - found.index());
  }

  /// Returns the handle of a new page's first name. The caller must put a name there.
  Handle add_page(Run* run, std::uint32_t offset);
  NamePage& page(Handle handle) const {
    return page_frames_[handle / NamePage::size / frame_pages][handle / NamePage::size % frame_pages];
  }

  template <typename Visit>
  void for_each_page(Visit visit) const {
    for (std::size_t number = 0; number < page_count_; ++number) {
      const Handle handle = handle_of_page(number);
      if (page(handle).held != 0) visit(page(handle), handle);
    }
  }

  /// Call this after removals. It gives memory back when much is unused, and handles may then change.
  void tidy(std::size_t removed) {
    removed_since_rebuild_ += removed;
    // A cache that evicts is full, so its table needs no more room to grow.
    const bool roomy = removed_since_rebuild_ > size_ / 8 + 1024 && size_ < bucket_count_ * (max_bucket_load - 2);
    if ((roomy && bucket_frames_.size() > 8) || free_pages_.size() > page_count_ / 4 * 3 + 2 * frame_pages) compact();
  }
  void compact();
  void clear();
  std::size_t memory_bytes() const;

 private:
  // Not a character type, so that the compiler knows that writing one changes nothing else.
  enum class Byte : std::uint8_t {};

  struct alignas(64) Bucket {
    static constexpr unsigned size = 12;

    /// A bit for each slot with this tag. An empty slot has the tag 0.
    unsigned slots_with(std::uint8_t tag) const {
#if defined(__SSE2__)
      const __m128i all = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
      return _mm_movemask_epi8(_mm_cmpeq_epi8(all, _mm_set1_epi32(static_cast<int>(tag * 0x01010101U)))) & 0xfff;
#else
      unsigned slots = 0;
      for (unsigned slot = 0; slot < size; ++slot) slots |= unsigned{tags[slot] == Byte{tag}} << slot;
      return slots;
#endif
    }

    /// A count that has reached its limit stays there.
    void count_overflow(unsigned kind, int change) {
      if (overflowed[kind] != Byte{255})
        overflowed[kind] = static_cast<Byte>(static_cast<int>(overflowed[kind]) + change);
    }

    std::array<Byte, size> tags;
    /// How many names passed over this bucket because it was full, by two bits of their hash.
    std::array<Byte, 4> overflowed;
    /// The top four bits of each are more bits of the hash, which spare most needless looks at a page.
    std::array<Handle, size> handles;
  };

  static constexpr unsigned handle_bits = 28;
  // Buckets and pages lie in small frames, so that a table grows and shrinks without leaving large holes.
  static constexpr std::size_t frame_pages = 32;
  static constexpr std::size_t frame_buckets = 64;
  static constexpr std::size_t max_pages = (std::size_t{1} << handle_bits) / NamePage::size;
  static constexpr std::size_t max_bucket_load = 8;

  static std::uint8_t tag(std::uint64_t hash) {
    const auto low = static_cast<std::uint8_t>(hash);
    return low + static_cast<std::uint8_t>(low == 0);
  }
  static unsigned overflow_class(std::uint64_t hash) { return hash >> 8 & 3; }
  static Handle check_bits(std::uint64_t hash) { return static_cast<Handle>(hash) >> handle_bits << handle_bits; }
  static Handle handle_of_page(std::size_t number) { return static_cast<Handle>(number * NamePage::size); }
  std::size_t home(std::uint64_t hash) const { return (hash >> 32) * bucket_count_ >> 32; }
  std::size_t next(std::size_t at) const { return at + 1 == bucket_count_ ? 0 : at + 1; }
  Bucket& bucket(std::size_t at) const { return bucket_frames_[at / frame_buckets][at % frame_buckets]; }

  void grow(std::size_t names);
  void rebuild(std::size_t frames);

  Arena& arena_;
  std::vector<Bucket*> bucket_frames_;
  std::size_t bucket_count_ = 0;
  std::size_t size_ = 0;
  std::size_t removed_since_rebuild_ = 0;
  std::vector<NamePage*> page_frames_;
  std::size_t page_count_ = 0;
  std::vector<Handle> free_pages_;
};

}  // namespace kvatlas
