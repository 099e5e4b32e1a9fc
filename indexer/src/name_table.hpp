// One source's table from name to place. Only the writer uses it.
//
// Every stored and removed block passes through here, so this is where the index spends its time and its memory.
// Names of neighbouring blocks sit side by side in pages, which share one place; a chain is written and read in order.
// The hash table then needs only five bytes for a name: a tag, and a handle into the pages. An operation touches one
// random cache line, which the caller can prefetch.
#pragma once

#include <array>
#include <bit>
#include <memory>
#include <vector>

#include "events/src/mix.hpp"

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
  std::uint64_t held;
  /// The offset of names[0] in the run.
  std::uint32_t offset;
  std::array<BlockName, size> names;
};

class NameTable {
 public:
  /// A page's number times 16, plus an index into it.
  using Handle = std::uint32_t;
  /// Handles have 28 bits. Past this many pages a store is refused.
  static constexpr std::size_t max_pages = std::size_t{1} << 24;

  /// The result of a search. It is valid until the table changes.
  struct Found {
    NamePage* page = nullptr;
    Handle handle = 0;
    std::size_t bucket = 0;
    unsigned slot = 0;

    unsigned index() const { return handle % NamePage::size; }
    explicit operator bool() const { return page != nullptr; }
  };

  NameTable() { rebuild(0); }

  static std::uint64_t hash(BlockName name) { return mix(static_cast<std::uint64_t>(name)); }
  void prefetch(BlockName name) const {
    const Bucket* const bucket = &buckets_[home(hash(name))];
    __builtin_prefetch(bucket, 1);
    asm volatile("" : : "r"(bucket));  // GCC 12 drops calls of a function that does nothing but prefetch
  }

  Found find(BlockName name, std::uint64_t hash) const {
    std::size_t at = home(hash);
    for (std::size_t probes = buckets_.size(); probes > 0; --probes, at = next(at)) {
      const Bucket& bucket = buckets_[at];
      for (unsigned slots = bucket.slots_with(tag(hash)); slots != 0; slots &= slots - 1) {
        const auto slot = static_cast<unsigned>(std::countr_zero(slots));
        const Handle handle = bucket.handles[slot] ^ check_bits(hash);
        if (handle >> handle_bits != 0) continue;
        NamePage& candidate = page(handle);
        if (candidate.names[handle % NamePage::size] == name) return {&candidate, handle, at, slot};
      }
      if (bucket.overflowed == 0) [[likely]] {
        break;
      }
    }
    return {};
  }
  Found find(BlockName name) const { return find(name, hash(name)); }

  /// Makes room for this many more names.
  void reserve(std::size_t more) {
    if (size_ + more > buckets_.size() * max_bucket_load) rebuild(size_ + more);
  }

  /// The name must be absent, and room reserved.
  void insert(std::uint64_t hash, Handle handle) {
    std::size_t at = home(hash);
    unsigned empty = buckets_[at].slots_with(0);
    while (empty == 0) [[unlikely]] {
      ++buckets_[at].overflowed;
      at = next(at);
      empty = buckets_[at].slots_with(0);
    }
    const int slot = std::countr_zero(empty);
    buckets_[at].tags[slot] = Tag{tag(hash)};
    buckets_[at].handles[slot] = handle | check_bits(hash);
    ++size_;
  }

  /// Erases a name that no tier holds any more, and frees its page if that was the last.
  void erase(const Found& found, std::uint64_t hash) {
    buckets_[found.bucket].tags[found.slot] = Tag{0};
    for (std::size_t at = home(hash); at != found.bucket; at = next(at)) --buckets_[at].overflowed;
    --size_;
    if (found.page->held == 0) free_pages_.push_back(found.handle - found.index());
  }

  /// Returns the handle of a new page's first name. The caller must put a name there.
  Handle add_page(Run* run, std::uint32_t offset);
  NamePage& page(Handle handle) const {
    const std::size_t number = handle / NamePage::size;
    return (*chunks_[number / chunk_pages])[number % chunk_pages];
  }
  bool has_room_for(std::size_t names) const { return page_count_ - free_pages_.size() + names <= max_pages; }

  template <typename Visit>
  void for_each_page(Visit visit) const {
    for (std::size_t number = 0; number < page_count_; ++number) {
      const auto handle = static_cast<Handle>(number * NamePage::size);
      if (page(handle).held != 0) visit(page(handle), handle);
    }
  }

  /// Whether most pages are free.
  bool sparse() const { return free_pages_.size() > page_count_ / 4 * 3 + 4 * chunk_pages; }
  /// Gives unused memory back. Handles change.
  void compact();
  std::size_t memory_bytes() const;

 private:
  static constexpr unsigned handle_bits = 28;
  static constexpr std::size_t chunk_pages = 16;
  // At 7 names in 12 slots about one bucket in forty overflows.
  static constexpr std::size_t max_bucket_load = 7;

  // Not a character type, so that the compiler knows that writing one changes nothing else.
  enum class Tag : std::uint8_t {};

  struct alignas(64) Bucket {
    static constexpr unsigned size = 12;

    /// A bit for each slot with this tag. An empty slot has the tag 0.
    unsigned slots_with(std::uint8_t tag) const {
#if defined(__SSE2__)
      const __m128i all = _mm_load_si128(reinterpret_cast<const __m128i*>(this));
      return _mm_movemask_epi8(_mm_cmpeq_epi8(all, _mm_set1_epi32(static_cast<int>(tag * 0x01010101U)))) & 0xfff;
#else
      unsigned slots = 0;
      for (unsigned slot = 0; slot < size; ++slot) slots |= unsigned{tags[slot] == Tag{tag}} << slot;
      return slots;
#endif
    }

    std::array<Tag, size> tags;
    /// How many names passed over this bucket because it was full.
    std::uint32_t overflowed;
    /// The top four bits of each are more bits of the hash, which spare most needless looks at a page.
    std::array<Handle, size> handles;
  };

  static std::uint8_t tag(std::uint64_t hash) {
    const auto low = static_cast<std::uint8_t>(hash);
    return low + static_cast<std::uint8_t>(low == 0);
  }
  static Handle check_bits(std::uint64_t hash) { return static_cast<Handle>(hash) >> handle_bits << handle_bits; }
  std::size_t home(std::uint64_t hash) const { return (hash >> 32) * buckets_.size() >> 32; }
  std::size_t next(std::size_t bucket) const { return bucket + 1 == buckets_.size() ? 0 : bucket + 1; }
  void rebuild(std::size_t names);

  std::vector<Bucket> buckets_;
  std::size_t size_ = 0;
  std::vector<std::unique_ptr<std::array<NamePage, chunk_pages>>> chunks_;
  std::size_t page_count_ = 0;
  std::vector<Handle> free_pages_;
};

}  // namespace kvatlas
