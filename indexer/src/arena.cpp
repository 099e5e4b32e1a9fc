#include "arena.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <bit>
#include <new>

#if defined(__SANITIZE_ADDRESS__)
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(address, bytes) ((void)(address), (void)(bytes))
#define ASAN_UNPOISON_MEMORY_REGION(address, bytes) ((void)(address), (void)(bytes))
#endif

namespace kvatlas {

/// In a free piece's first grain. Its last grain starts with the size too.
struct Arena::Free {
  std::size_t bytes;
  Free* previous;
  Free* next;
};

struct Arena::Mark {
  explicit Mark(std::byte* grain) {
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(grain) % slab_bytes;
    word = &reinterpret_cast<SlabHead*>(grain - offset)->marks[offset / grain_bytes / 64];
    bit = std::uint64_t{1} << offset / grain_bytes % 64;
  }
  explicit operator bool() const { return (*word & bit) != 0; }
  void set(bool on) const { *word = on ? *word | bit : *word & ~bit; }

  std::uint64_t* word;
  std::uint64_t bit;
};

namespace {

/// A huge page is resident as a whole, which only an arena of this many slabs can afford.
constexpr std::uint32_t slabs_of_small_pages = 6;

/// One list for each size up to 16 grains, and then eight for each doubling.
std::size_t list_of(std::size_t bytes) {
  const std::size_t grains = bytes / Arena::grain_bytes;
  const int shift = std::max(0, static_cast<int>(std::bit_width(grains)) - 4);
  return static_cast<std::size_t>(shift) * 8 + (grains >> shift);
}

}  // namespace

Arena::Arena() : slabs_(std::make_unique_for_overwrite<std::uintptr_t[]>(max_slabs)) { slabs_[0] = 0; }

Arena::~Arena() {
  for (std::uint32_t number = 1; number < slab_count_; ++number) {
    if (slabs_[number] != 0) unmap_slab(number);
  }
}

std::byte* Arena::map_slab(std::size_t bytes) {
  if (free_numbers_.empty() && slab_count_ == max_slabs) throw std::bad_alloc();
  free_numbers_.reserve(std::bit_ceil(slab_count_));
  void* const mapped = mmap(nullptr, bytes + slab_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(mapped) % slab_bytes;
  std::byte* const slab = static_cast<std::byte*>(mapped) + before;
  if (before > 0) munmap(mapped, before);
  munmap(slab + bytes, slab_bytes - before);

  if (free_numbers_.empty()) free_numbers_.push_back(slab_count_++);
  const std::uint32_t number = free_numbers_.back();
  free_numbers_.pop_back();
  madvise(slab, bytes, number <= slabs_of_small_pages ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  auto* const head = reinterpret_cast<SlabHead*>(slab);
  head->number = number;
  head->mapped_bytes = bytes;
  std::atomic_ref(slabs_[number]).store(reinterpret_cast<std::uintptr_t>(slab), std::memory_order_relaxed);
  return slab + sizeof(SlabHead);
}

void Arena::unmap_slab(std::uint32_t number) {
  auto* const head = reinterpret_cast<SlabHead*>(std::atomic_ref(slabs_[number]).exchange(0));
  ASAN_UNPOISON_MEMORY_REGION(head, head->mapped_bytes);
  munmap(head, head->mapped_bytes);
  free_numbers_.push_back(number);
}

void Arena::link(std::byte* piece, std::size_t bytes) {
  std::byte* const last = piece + bytes - grain_bytes;
  ASAN_UNPOISON_MEMORY_REGION(piece, sizeof(Free));
  ASAN_UNPOISON_MEMORY_REGION(last, sizeof(Free));
  const std::size_t list = list_of(bytes);
  new (last) Free{bytes, nullptr, nullptr};
  Free* const added = new (piece) Free{bytes, nullptr, lists_[list]};
  if (added->next != nullptr) added->next->previous = added;
  lists_[list] = added;
  filled_lists_[list / 64] |= std::uint64_t{1} << list % 64;
  Mark(piece).set(true);
  Mark(last).set(true);
}

void Arena::unlink(Free* piece) {
  const std::size_t list = list_of(piece->bytes);
  (piece->previous != nullptr ? piece->previous->next : lists_[list]) = piece->next;
  if (piece->next != nullptr) piece->next->previous = piece->previous;
  if (lists_[list] == nullptr) filled_lists_[list / 64] &= ~(std::uint64_t{1} << list % 64);
  auto* const first = reinterpret_cast<std::byte*>(piece);
  Mark(first).set(false);
  Mark(first + piece->bytes - grain_bytes).set(false);
}

// Asking for a few small pages at once takes a third less time than faulting them in one by one.
void Arena::fault_in(const std::byte* end) {
  constexpr std::size_t step_bytes = 32 << 10;
  const auto start = [this] { return reinterpret_cast<std::uintptr_t>(untouched_.data()); };
  while (reinterpret_cast<std::uintptr_t>(end) - start() < untouched_.size()) {
    madvise(untouched_.data(), step_bytes, MADV_POPULATE_WRITE);
    untouched_ = untouched_.subspan(step_bytes);
  }
}

void* Arena::cut(Free* piece, std::size_t bytes) {
  fault_in(reinterpret_cast<std::byte*>(piece) + bytes);
  const std::size_t rest = piece->bytes - bytes;
  unlink(piece);
  if (rest > 0) link(reinterpret_cast<std::byte*>(piece) + bytes, rest);
  taken_bytes_ += bytes;
  peak_bytes_ = std::max(peak_bytes_, taken_bytes_);
  ASAN_UNPOISON_MEMORY_REGION(piece, bytes);
  return piece;
}

Arena::Free* Arena::find(std::size_t bytes) const {
  const std::size_t own = list_of(bytes);
  if (lists_[own] != nullptr && lists_[own]->bytes >= bytes) return lists_[own];
  for (std::size_t list = own + 1; list < list_count; list += 64 - list % 64) {
    const std::uint64_t filled = filled_lists_[list / 64] >> list % 64;
    if (filled != 0) return lists_[list + static_cast<std::size_t>(std::countr_zero(filled))];
  }
  return nullptr;
}

void* Arena::take(std::size_t bytes) {
  if (bytes > max_cut_bytes) {
    std::byte* const piece = map_slab((sizeof(SlabHead) + bytes + slab_bytes - 1) / slab_bytes * slab_bytes);
    peak_bytes_ = std::max(peak_bytes_, taken_bytes_ += bytes);
    return piece;
  }
  if (Free* const piece = find(bytes)) return cut(piece, bytes);
  std::byte* const usable = map_slab(slab_bytes);
  untouched_ = {usable - sizeof(SlabHead), slab_bytes};
  ASAN_POISON_MEMORY_REGION(usable, usable_bytes);
  link(usable, usable_bytes);
  return cut(find(bytes), bytes);
}

bool Arena::take_at(void* end, std::size_t bytes) {
  if (!Mark(static_cast<std::byte*>(end)) || static_cast<Free*>(end)->bytes < bytes) return false;
  cut(static_cast<Free*>(end), bytes);
  return true;
}

void Arena::give_back(void* piece, std::size_t bytes) noexcept {
  taken_bytes_ -= bytes;
  if (bytes > max_cut_bytes) return unmap_slab(static_cast<std::uint32_t>(ref_of(piece)) >> 16);
  ASAN_POISON_MEMORY_REGION(piece, bytes);
  auto* begin = static_cast<std::byte*>(piece);
  std::byte* end = begin + bytes;
  if (Mark(begin - grain_bytes)) {
    begin -= reinterpret_cast<Free*>(begin - grain_bytes)->bytes;
    unlink(reinterpret_cast<Free*>(begin));
  }
  if (Mark(end)) {
    auto* const after = reinterpret_cast<Free*>(end);
    end += after->bytes;
    unlink(after);
  }
  link(begin, static_cast<std::size_t>(end - begin));
  // A table that is rebuilt, or a source that is replaced, takes its memory again at once.
  if (peak_bytes_ - taken_bytes_ > taken_bytes_ / 4 + 2 * slab_bytes) release_free_pages();
}

void Arena::release_free_pages() {
  for (std::uint32_t number = 1; number < slab_count_; ++number) {
    if (slabs_[number] == 0) continue;
    auto* const first = reinterpret_cast<Free*>(slabs_[number] + sizeof(SlabHead));
    if (!Mark(reinterpret_cast<std::byte*>(first)) || first->bytes < usable_bytes) continue;
    unlink(first);
    unmap_slab(number);
    untouched_ = {};
  }
  const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  for (std::size_t list = list_of(2 * page_bytes); list < list_count; ++list) {
    for (Free* piece = lists_[list]; piece != nullptr; piece = piece->next) {
      auto* const first = reinterpret_cast<std::byte*>(piece);
      const std::size_t kept = page_bytes - reinterpret_cast<std::uintptr_t>(first) % page_bytes;
      madvise(first + kept, (piece->bytes - kept - grain_bytes) / page_bytes * page_bytes, MADV_DONTNEED);
    }
  }
  peak_bytes_ = taken_bytes_;
}

}  // namespace kvatlas
