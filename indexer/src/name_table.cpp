#include "name_table.hpp"

#include <algorithm>
#include <cstring>

namespace kvatlas {
namespace {

template <std::size_t frame_items, typename Item>
void resize(std::vector<Item*>& frames, std::size_t count, Arena& arena) {
  for (; frames.size() > count; frames.pop_back()) arena.give_back(frames.back(), frame_items * sizeof(Item));
  while (frames.size() < count) frames.push_back(static_cast<Item*>(arena.take(frame_items * sizeof(Item))));
}

}  // namespace

NameTable::~NameTable() {
  resize<frame_buckets>(bucket_frames_, 0, arena_);
  resize<frame_pages>(page_frames_, 0, arena_);
}

NameTable::Handle NameTable::add_page(Run* run, std::uint32_t offset) {
  Handle handle = 0;
  if (free_pages_.empty()) {
    resize<frame_pages>(page_frames_, page_count_ / frame_pages + 1, arena_);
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
  // These sizes leave a cache of 2^n blocks at the load that compact() would choose. Small tables take larger steps.
  std::size_t frames = 1;
  while (frames * frame_buckets * max_bucket_load < names || frames < bucket_frames_.size() * 3 / 2) {
    frames = frames == 2 ? 9 : frames == 9 ? 36 : 2 * frames;
  }
  rebuild(frames);
}

void NameTable::rebuild(std::size_t frames) {
  resize<frame_buckets>(bucket_frames_, frames, arena_);
  for (Bucket* frame : bucket_frames_) std::memset(frame, 0, frame_buckets * sizeof(Bucket));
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
  resize<frame_pages>(page_frames_, (live_pages + frame_pages - 1) / frame_pages, arena_);
  free_pages_ = std::vector<Handle>();
  rebuild(size_ / (frame_buckets * (max_bucket_load - 1)) + 1);
  page_frames_.shrink_to_fit();
  bucket_frames_.shrink_to_fit();
}

void NameTable::clear() {
  page_count_ = size_ = 0;
  compact();
}

std::size_t NameTable::memory_bytes() const {
  return bucket_count_ * sizeof(Bucket) + page_frames_.size() * frame_pages * sizeof(NamePage) +
         (bucket_frames_.capacity() + page_frames_.capacity()) * sizeof(void*) +
         free_pages_.capacity() * sizeof(Handle);
}

}  // namespace kvatlas
