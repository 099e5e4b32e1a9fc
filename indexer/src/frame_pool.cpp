#include "indexer/src/frame_pool.hpp"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstdint>
#include <new>

namespace kvatlas {

FramePool::~FramePool() {
  for (std::byte* slab : slabs_) munmap(slab, slab_bytes);
}

void FramePool::add_slab() {
  void* const mapped = mmap(nullptr, 2 * slab_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::bad_alloc();
  const std::size_t before = -reinterpret_cast<std::uintptr_t>(mapped) % slab_bytes;
  std::byte* const slab = static_cast<std::byte*>(mapped) + before;
  if (before > 0) munmap(mapped, before);
  munmap(slab + slab_bytes, slab_bytes - before);
  // The first slab keeps small pages, so that a small model costs little.
  madvise(slab, slab_bytes, slabs_.empty() ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
  slabs_.push_back(slab);
  for (std::size_t frame = slab_frames; frame > 0; --frame) released_.push_back(slab + (frame - 1) * frame_bytes);
  // Frames are given back in destructors, which must not fail.
  for (auto* frames : {&spare_, &released_}) {
    if (frames->capacity() < slabs_.size() * slab_frames) frames->reserve(2 * slabs_.size() * slab_frames);
  }
}

void* FramePool::take() {
  if (spare_.empty() && released_.empty()) add_slab();
  auto& frames = spare_.empty() ? released_ : spare_;
  std::byte* const frame = frames.back();
  frames.pop_back();
  ++taken_;
  return frame;
}

void FramePool::give_back(void* frame) {
  spare_.push_back(static_cast<std::byte*>(frame));
  --taken_;
  // A table that is rebuilt, or a source that is replaced, takes its frames again at once.
  if (spare_.size() > taken_ / 4 + 2 * slab_frames) release_spare_frames();
}

void FramePool::release_spare_frames() {
  const auto page_bytes = static_cast<std::uintptr_t>(sysconf(_SC_PAGESIZE));
  std::sort(spare_.begin(), spare_.end());
  for (std::size_t first = 0, last = 0; first < spare_.size(); first = last) {
    for (++last; last < spare_.size() && spare_[last] == spare_[last - 1] + frame_bytes;) ++last;
    // Whole pages only: a page may be larger than a frame.
    std::byte* const begin = spare_[first] + -reinterpret_cast<std::uintptr_t>(spare_[first]) % page_bytes;
    const std::ptrdiff_t bytes = spare_[last - 1] + frame_bytes - begin;
    if (bytes > 0) madvise(begin, static_cast<std::size_t>(bytes) / page_bytes * page_bytes, MADV_DONTNEED);
  }
  released_.insert(released_.end(), spare_.rbegin(), spare_.rend());
  spare_.clear();
}

}  // namespace kvatlas
