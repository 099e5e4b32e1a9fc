#include "indexer/src/name_table.hpp"

#include <algorithm>
#include <cstring>

namespace kvatlas {
namespace {

template <typename Item>
void resize(std::vector<Item*>& frames, std::size_t count, FramePool& pool) {
  for (; frames.size() > count; frames.pop_back()) pool.give_back(frames.back());
  while (frames.size() < count) frames.push_back(static_cast<Item*>(pool.take()));
}

}  // namespace

NameTable::~NameTable() {
  resize(bucket_frames_, 0, frames_);
  resize(page_frames_, 0, frames_);
}

NameTable::Handle NameTable::add_page(Run* run, std::uint32_t offset) {
  Handle handle = 0;
  if (free_pages_.empty()) {
    resize(page_frames_, page_count_ / frame_pages + 1, frames_);
    handle = handle_of_page(page_count_++);
  } else {
    handle = free_pages_.back();
    free_pages_.pop_back();
  }
  NamePage& added = page(handle);
  added.run = run;
  added.held = 0;
  added.offset = offset;
  return handle;
}

void NameTable::grow(std::size_t names) {
  // Doubling from nine frames leaves a cache of 2^n blocks at the load that compact() would choose.
  std::size_t frames = 1;
  while (frames * frame_buckets * max_bucket_load < names || frames < bucket_frames_.size() * 3 / 2) {
    frames = frames == 4 ? 9 : 2 * frames;
  }
  rebuild(frames);
}

void NameTable::rebuild(std::size_t frames) {
  resize(bucket_frames_, frames, frames_);
  for (Bucket* frame : bucket_frames_) std::memset(frame, 0, FramePool::frame_bytes);
  bucket_count_ = frames * frame_buckets;
  size_ = removed_since_rebuild_ = 0;
  for_each_page([this](const NamePage& from, Handle first) {
    for (unsigned used = from.used(); used != 0; used &= used - 1) {
      const auto index = static_cast<unsigned>(std::countr_zero(used));
      insert(hash(from.names[index]), first + index);
    }
  });
}

void NameTable::compact() {
  std::size_t live_pages = 0;
  for_each_page([&](const NamePage& from, Handle) { page(handle_of_page(live_pages++)) = from; });
  page_count_ = live_pages;
  resize(page_frames_, (live_pages + frame_pages - 1) / frame_pages, frames_);
  free_pages_ = std::vector<Handle>();
  rebuild(size_ / (frame_buckets * (max_bucket_load - 1)) + 1);
}

void NameTable::clear() {
  page_count_ = size_ = 0;
  compact();
}

std::size_t NameTable::memory_bytes() const {
  return (bucket_frames_.size() + page_frames_.size()) * (FramePool::frame_bytes + 3 * sizeof(void*)) +
         free_pages_.capacity() * sizeof(Handle);
}

}  // namespace kvatlas
