// The allocator of one index. It hands out pieces of whole cache lines, cut from huge pages. It is not thread-safe.
//
// Nearly every step of a store, a removal or a lookup touches a random line. On ordinary pages each of those also
// misses the TLB, which no prefetch hides. A piece has no header, so its tail can be given back alone, and it grows in
// place if its neighbour is free.
//
// Invariant: no two free pieces touch. Each is in the list for its size, and has its first and last line marked.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace kvatlas {

class Arena {
 public:
  static constexpr std::size_t line_bytes = 64;
  static constexpr std::size_t max_piece_bytes = std::size_t{1} << 20;

  Arena() = default;
  ~Arena();
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  // Every size is a positive multiple of line_bytes.

  /// Returns uninitialised memory. Throws std::bad_alloc.
  void* take(std::size_t bytes);
  /// Takes the bytes that follow `end`, which is the end of a taken piece, if they are free.
  bool take_at(void* end, std::size_t bytes);
  /// Frees a taken piece, or any part of one.
  void give_back(void* piece, std::size_t bytes) noexcept;

 private:
  struct Free;
  static constexpr std::size_t list_count = 128;

  void add_slab();
  void link(std::byte* piece, std::size_t bytes);
  void unlink(Free* piece);
  void* cut(Free* piece, std::size_t bytes);
  Free* find(std::size_t bytes) const;
  void release_free_pages();

  std::array<Free*, list_count> lists_{};
  std::array<std::uint64_t, list_count / 64> filled_lists_{};
  std::vector<std::byte*> slabs_;
  std::size_t taken_bytes_ = 0;
  /// The most that was taken since free pages were last released.
  std::size_t peak_bytes_ = 0;
};

}  // namespace kvatlas
