// Maps one source's block names to their places in the tree. The caller must hold the index's writer mutex.
//
// Every stored and removed block passes through here, so this is where the index spends its time and its memory.
// Names of neighbouring blocks sit side by side in pages, which share one place; a chain is written and read in order.
// The hash table then needs only four bytes for a name: a tag, and the number of its page. An operation touches one
// random cache line, which the caller can prefetch. docs/design.md compares it with a library table.
#pragma once

#include <bit>
#include <span>

#include "arena.hpp"
#include "name_bucket.hpp"
#include "prefetch.hpp"

namespace kvatlas {

/// The names of up to seven neighbouring blocks of a run, in one cache line.
struct NamePage {
  static constexpr unsigned size = 7;
  static constexpr unsigned all = (1U << size) - 1;

  /// Moves a mask of names to where `held` has them for the tier.
  static constexpr unsigned in_tier(Tier tier, unsigned mask) { return mask << static_cast<unsigned>(tier) * size; }
  /// Bit n of these two is about names[n]: whether the tier holds it, and whether any does.
  unsigned held_by(Tier tier) const { return held >> static_cast<unsigned>(tier) * size & all; }
  unsigned used() const { return (held | held >> size | held >> 2 * size) & all; }
  /// Bit n says that tier n holds this name.
  unsigned tiers(unsigned index) const {
    const unsigned bits = held >> index;
    return (bits & 1) | (bits >> (size - 1) & 2) | (bits >> (2 * size - 2) & 4);
  }

  /// In a free page, it is the number of the next free one.
  Arena::Ref run;
  /// A bit for each tier and name. The page is free when it is 0.
  std::uint32_t held : 21;
  /// The offset of names[0] in the run.
  std::uint32_t offset : 11;
  std::array<BlockName, size> names;
};

class NameTable {
 public:
  /// Where a name is. It is valid until the next call of tidy(), compact() or clear().
  struct Found {
    NamePage* page = nullptr;
    std::uint32_t number = 0;
    unsigned index = 0;

    explicit operator bool() const { return page != nullptr; }
  };

  /// Every piece that is taken from the arena must be of whole cache lines.
  explicit NameTable(Arena& arena) : arena_(arena) { rebuild(1); }
  ~NameTable();
  NameTable(const NameTable&) = delete;
  NameTable& operator=(const NameTable&) = delete;

  /// The first step of an operation on a name. It is valid until the table is rebuilt, which reserve() may do too.
  struct Probe {
    /// False for nearly every name that the table lacks.
    bool may_be_known() const { return home->slots_with(hash.tag()) != 0 || home->overflowed(hash.tag()); }

    NameHash hash;
    NameBucket* home;
  };

  /// Also prefetches the name's bucket.
  Probe probe(BlockName name) const {
    const NameHash hash(name);
    NameBucket* const home = &bucket(hash.home(bucket_count_));
    prefetch_line(home);
    return {hash, home};
  }
  /// Call it a while after probe(), when the bucket is in the CPU's cache.
  void prefetch_page(Probe probe) const {
    const unsigned slots = probe.home->slots_with(probe.hash.tag());
    if (slots == 0) return;
    const std::uint32_t number = probe.hash.toggle(probe.home->entry(std::countr_zero(slots)));
    if (number < page_count_) prefetch_line(&page(number));
  }

  Found find(BlockName name) const;

  /// Makes room for this many more names. False if they might not all get a page.
  bool reserve(std::size_t more) {
    if (page_count_ - free_count_ + more > max_pages) return false;
    if (size_ + more > bucket_count_ * max_bucket_load) grow(size_ + more);
    return true;
  }

  /// Records that a name is on this page. The name must be absent, and room reserved.
  void insert(Probe probe, std::uint32_t number) {
    NameBucket* line = probe.home;
    if (line->empty_slots() == 0) [[unlikely]] {
      line = overflow(probe.hash);
    }
    line->fill(std::countr_zero(line->empty_slots()), probe.hash.tag(), probe.hash.toggle(number));
    ++size_;
  }

  /// Forgets that a name is on this page. Slots that agree in their tag and their entry can stand for each other.
  void erase(Probe probe, std::uint32_t number) {
    --size_;
    const unsigned slots = probe.home->slots_with(probe.hash.tag());
    if (slots != 0 && probe.home->entry(std::countr_zero(slots)) == probe.hash.toggle(number)) [[likely]] {
      return probe.home->clear(std::countr_zero(slots));
    }
    search_and_erase(probe.hash, number);
  }

  /// Returns the first place of an empty page. The caller must put a name there, or else free it.
  Found add_page(Arena::Ref run, std::uint32_t offset);
  void free_page(const Found& empty) {
    empty.page->run = Arena::Ref{first_free_};
    first_free_ = empty.number;
    ++free_count_;
  }

  template <typename Visit>
  void for_each_page(Visit visit) const {
    for (std::uint32_t number = 0; number < page_count_; ++number) {
      if (page(number).held != 0) visit(page(number), number);
    }
  }
  /// A copy of the pages, free ones included.
  std::vector<NamePage> copy_pages() const;

  /// Call this after removals. It compacts the table when much is unused, and then returns true.
  bool tidy(std::size_t removed) {
    removed_since_rebuild_ += removed;
    // A cache that evicts is full, so its table needs no more room to grow.
    const bool roomy = removed_since_rebuild_ > size_ / 8 + 1024 &&
                       size_ + frame_lines * settled_bucket_load < bucket_count_ * (settled_bucket_load - 1);
    if (!roomy && free_count_ <= page_count_ / 4 * 3 + 2 * frame_lines) return false;
    compact();
    return true;
  }
  void compact();
  void clear();

  std::size_t memory_bytes() const;

 private:
  static constexpr std::size_t max_pages = std::size_t{1} << 24;
  // Buckets and pages lie in small frames, so that a table grows and shrinks without leaving large holes.
  static constexpr std::size_t frame_lines = 64;
  static constexpr std::size_t max_bucket_load = 12;
  static constexpr std::size_t settled_bucket_load = 10;

  std::size_t next(std::size_t at) const { return at + 1 == bucket_count_ ? 0 : at + 1; }
  NameBucket& bucket(std::size_t at) const { return bucket_frames_[at / frame_lines][at % frame_lines]; }
  NamePage& page(std::uint32_t number) const { return page_frames_[number / frame_lines][number % frame_lines]; }

  /// Returns the first bucket with room after the name's own, and counts the name in those that it passes over.
  NameBucket* overflow(NameHash hash);
  void search_and_erase(NameHash hash, std::uint32_t number);
  void grow(std::size_t names);
  void rebuild(std::size_t frames);

  Arena& arena_;
  std::vector<NameBucket*> bucket_frames_;
  std::size_t bucket_count_ = 0;
  std::size_t size_ = 0;
  std::size_t removed_since_rebuild_ = 0;
  std::vector<NamePage*> page_frames_;
  std::uint32_t page_count_ = 0;
  std::uint32_t free_count_ = 0;
  std::uint32_t first_free_ = 0;
};

/// Goes through the names or the blocks of an event, and probes them well before their turn.
template <typename Item>
class NameCursor {
 public:
  NameCursor(const NameTable& table, std::span<const Item> all) : items(all), table_(table) {}

  /// Call it whenever `at` has moved.
  void look_ahead() {
    const std::size_t end = std::min(items.size(), at + distance);
    for (std::size_t next = probed_; next < end; ++next) ring_[next % ring_size] = table_.probe(name_in(items[next]));
    probed_ = end;
  }
  /// The probe of items[at + ahead].
  NameTable::Probe probe(std::size_t ahead) const { return ring_[(at + ahead) % ring_size]; }

  const std::span<const Item> items;
  std::size_t at = 0;

 private:
  /// Far enough ahead to cover a miss to memory.
  static constexpr std::size_t distance = 42;
  static constexpr std::size_t ring_size = 64;

  static BlockName name_in(BlockName name) { return name; }
  static BlockName name_in(const StoredBlock& block) { return block.name; }

  const NameTable& table_;
  std::size_t probed_ = 0;
  std::array<NameTable::Probe, ring_size> ring_;
};

}  // namespace kvatlas
