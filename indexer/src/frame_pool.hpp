// Frames of 4 KiB for the name tables of one index, cut from huge pages. Not thread-safe.
//
// A store or a removal touches one random line of a table. On ordinary pages nearly each of those also misses the
// TLB, which no prefetch hides. One size of frame also means that tables can grow and shrink without leaving holes.
#pragma once

#include <cstddef>
#include <vector>

namespace kvatlas {

class FramePool {
 public:
  static constexpr std::size_t frame_bytes = 4096;

  FramePool() = default;
  ~FramePool();
  FramePool(const FramePool&) = delete;
  FramePool& operator=(const FramePool&) = delete;

  /// Its bytes are arbitrary. Throws std::bad_alloc.
  void* take();
  void give_back(void* frame);

 private:
  static constexpr std::size_t slab_bytes = 2 << 20;
  static constexpr std::size_t slab_frames = slab_bytes / frame_bytes;

  void add_slab();
  void release_spare_frames();

  std::vector<std::byte*> slabs_;
  /// Free frames that still have memory behind them, and those that do not.
  std::vector<std::byte*> spare_;
  std::vector<std::byte*> released_;
  std::size_t taken_ = 0;
};

}  // namespace kvatlas
