// An allocator for the index. It hands out pieces of whole grains, cut from slabs of 2 MiB. Only at() is thread-safe.
//
// A piece has no header, so its tail can be given back alone, and it grows in place if its neighbour is free. A Ref
// names a piece in half the space of a pointer. A large arena asks for huge pages, because nearly every step of a
// store, a removal or a lookup touches a random line, and on ordinary pages each of those also misses the TLB.
//
// Invariant: no two free pieces touch. Each is in the list for its size, and has its first and last grain marked.
#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace kvatlas {

class Arena {
 public:
  /// If every size that an arena is asked for is a multiple of a cache line, its pieces are aligned to cache lines.
  static constexpr std::size_t grain_bytes = 32;
  /// A larger piece is mapped by itself. It cannot grow, and must be given back whole.
  static constexpr std::size_t max_cut_bytes = std::size_t{1} << 20;

  /// A slab's number, and then 16 bits for the grain in it. That limits an arena to 128 GiB.
  enum class Ref : std::uint32_t { none };

  static constexpr std::size_t in_grains(std::size_t bytes) {
    return (bytes + grain_bytes - 1) / grain_bytes * grain_bytes;
  }

  Arena();
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Every size is a positive multiple of grain_bytes.
  /// Returns uninitialised memory. Throws std::bad_alloc.
  void* take(std::size_t bytes);
  /// Takes the bytes that follow `end`, which is the end of a taken piece, if they are free.
  bool take_at(void* end, std::size_t bytes);
  /// Frees a taken piece, or any part of one.
  void give_back(void* piece, std::size_t bytes) noexcept;

  static Ref ref_of(const void* piece) {
    const std::size_t offset = reinterpret_cast<std::uintptr_t>(piece) % slab_bytes;
    const auto* const head = reinterpret_cast<const SlabHead*>(static_cast<const std::byte*>(piece) - offset);
    return Ref{head->number << 16 | static_cast<std::uint32_t>(offset / grain_bytes)};
  }
  /// The Ref of a piece that has been given back, and Ref::none, yield an address that is good only for prefetching.
  template <typename Item>
  Item* at(Ref ref) const {
    const auto bits = static_cast<std::uint32_t>(ref);
    const std::uintptr_t slab = std::atomic_ref(slabs_[bits >> 16]).load(std::memory_order_relaxed);
    return reinterpret_cast<Item*>(slab + (bits & 0xffff) * grain_bytes);
  }

  std::size_t taken_bytes() const { return taken_bytes_; }

 private:
  struct Free;
  struct Mark;

  static constexpr std::size_t slab_bytes = std::size_t{2} << 20;
  static constexpr std::size_t max_slabs = std::size_t{1} << 16;
  static constexpr std::size_t list_count = 128;

  struct alignas(64) SlabHead {
    std::uint32_t number;
    std::size_t mapped_bytes;
    /// A bit for each grain of the slab.
    std::array<std::uint64_t, slab_bytes / grain_bytes / 64> marks;
  };
  /// A slab's last line is never used, so every piece has two neighbours.
  static constexpr std::size_t usable_bytes = slab_bytes - sizeof(SlabHead) - 64;

  /// Returns the start of the memory after the new slab's head.
  std::byte* map_slab(std::size_t bytes);
  void unmap_slab(std::uint32_t number);
  void link(std::byte* piece, std::size_t bytes);
  void unlink(Free* piece);
  void* cut(Free* piece, std::size_t bytes);
  void fault_in(const std::byte* end);
  Free* find(std::size_t bytes) const;
  void release_free_pages();

  /// Addresses by number, with 0 for a slab that has gone. It never moves, and its unused pages cost nothing.
  const std::unique_ptr<std::uintptr_t[]> slabs_;

  alignas(64) std::array<Free*, list_count> lists_{};
  std::array<std::uint64_t, list_count / 64> filled_lists_{};
  /// Number 0 is left out, so that no piece is Ref::none.
  std::uint32_t slab_count_ = 1;
  std::vector<std::uint32_t> free_numbers_;
  /// The part of the newest slab whose pages have not been asked for.
  std::span<std::byte> untouched_;
  std::size_t taken_bytes_ = 0;
  /// The most that was taken since free pages were last released.
  std::size_t peak_bytes_ = 0;
};

}  // namespace kvatlas
