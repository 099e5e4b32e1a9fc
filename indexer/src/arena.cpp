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

/// In a free piece's first line. Its last line starts with the size too.
struct Arena::Free {
  std::size_t bytes;
  Free* previous;
  Free* next;
};

namespace {

constexpr std::size_t slab_bytes = std::size_t{2} << 20;
// A slab starts with a mark for each of its lines. Its last line is never used, so every piece has two neighbours.
constexpr std::size_t marks_bytes = slab_bytes / Arena::line_bytes / 8;
constexpr std::size_t usable_bytes = slab_bytes - marks_bytes - Arena::line_bytes;

struct Mark {
  explicit Mark(std::byte* line) {
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(line) % slab_bytes;
    word = reinterpret_cast<std::uint64_t*>(line - offset) + offset / Arena::line_bytes / 64;
    bit = std::uint64_t{1} << offset / Arena::line_bytes % 64;
  }
  explicit operator bool() const { return (*word & bit) != 0; }
  void set(bool on) const { *word = on ? *word | bit : *word & ~bit; }

  std::uint64_t* word;
  std::uint64_t bit;
};

/// One list for each size up to 16 lines, and then eight for each doubling.
std::size_t list_of(std::size_t bytes) {
  const std::size_t lines = bytes / Arena::line_bytes;
  const int shift = std::max(0, static_cast<int>(std::bit_width(lines)) - 4);
  return static_cast<std::size_t>(shift) * 8 + (lines >> shift);
}

void unmap(std::byte* slab) {
  ASAN_UNPOISON_MEMORY_REGION(slab, slab_bytes);
  munmap(slab, slab_bytes);
}

}  // namespace

Arena::~Arena() { std::ranges::for_each(slabs_, unmap); }

void Arena::add_slab() {
  slabs_.reserve(std::bit_ceil(slabs_.size() + 1));
  void* const mapped = mmap(nullptr, 2 * slab_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(mapped) % slab_bytes;
  std::byte* const slab = static_cast<std::byte*>(mapped) + before;
  if (before > 0) munmap(mapped, before);
  munmap(slab + slab_bytes, slab_bytes - before);
  // The first slab keeps small pages, so that a small model costs little.
  madvise(slab, slab_bytes, slabs_.empty() ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  slabs_.push_back(slab);
  ASAN_POISON_MEMORY_REGION(slab + marks_bytes, usable_bytes);
  link(slab + marks_bytes, usable_bytes);
}

void Arena::link(std::byte* piece, std::size_t bytes) {
  std::byte* const last = piece + bytes - line_bytes;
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
  Mark(first + piece->bytes - line_bytes).set(false);
}

void* Arena::cut(Free* piece, std::size_t bytes) {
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
  if (Free* const piece = find(bytes)) return cut(piece, bytes);
  add_slab();
  return cut(find(bytes), bytes);
}

bool Arena::take_at(void* end, std::size_t bytes) {
  if (!Mark(static_cast<std::byte*>(end)) || static_cast<Free*>(end)->bytes < bytes) return false;
  cut(static_cast<Free*>(end), bytes);
  return true;
}

void Arena::give_back(void* piece, std::size_t bytes) noexcept {
  ASAN_POISON_MEMORY_REGION(piece, bytes);
  taken_bytes_ -= bytes;
  auto* begin = static_cast<std::byte*>(piece);
  std::byte* end = begin + bytes;
  if (Mark(begin - line_bytes)) {
    begin -= reinterpret_cast<Free*>(begin - line_bytes)->bytes;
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
  std::erase_if(slabs_, [this](std::byte* slab) {
    auto* const first = reinterpret_cast<Free*>(slab + marks_bytes);
    if (!Mark(slab + marks_bytes) || first->bytes < usable_bytes) return false;
    unlink(first);
    unmap(slab);
    return true;
  });
  const auto page_bytes = static_cast<std::size_t>(sysconf(_SC_PAGESIZE));
  for (std::size_t list = list_of(2 * page_bytes); list < list_count; ++list) {
    for (Free* piece = lists_[list]; piece != nullptr; piece = piece->next) {
      auto* const first = reinterpret_cast<std::byte*>(piece);
      const std::size_t kept = page_bytes - reinterpret_cast<std::uintptr_t>(first) % page_bytes;
      madvise(first + kept, (piece->bytes - kept - line_bytes) / page_bytes * page_bytes, MADV_DONTNEED);
    }
  }
  peak_bytes_ = taken_bytes_;
}

}  // namespace kvatlas
