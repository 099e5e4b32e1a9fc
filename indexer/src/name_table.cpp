#include "name_table.hpp"

#include <algorithm>
#include <cstring>

namespace kvatlas {
namespace {

constexpr std::size_t frame_bytes = 4096;

template <typename Item>
void resize(std::vector<Item*>& frames, std::size_t count, Arena& arena) {
  static_assert(sizeof(Item) == 64);
  for (; frames.size() > count; frames.pop_back()) arena.give_back(frames.back(), frame_bytes);
  while (frames.size() < count) frames.push_back(static_cast<Item*>(arena.take(frame_bytes)));
}

}  // namespace

NameTable::~NameTable() {
  resize(bucket_frames_, 0, arena_);
  resize(page_frames_, 0, arena_);
}

NameTable::Found NameTable::find(BlockName name) const {
  const NameHash hash(name);
  std::size_t at = hash.home(bucket_count_);
  for (std::size_t probes = bucket_count_; probes > 0; --probes, at = next(at)) {
    const NameBucket& line = bucket(at);
    for (unsigned slots = line.slots_with(hash.tag()); slots != 0; slots &= slots - 1) {
      const std::uint32_t number = hash.toggle(line.entry(std::countr_zero(slots)));
      if (number >= page_count_) continue;
      NamePage& candidate = page(number);
      for (unsigned index = NamePage::size; index-- > 0;) {
        if (candidate.names[index] == name && (candidate.used() >> index & 1) != 0) return {&candidate, number, index};
      }
    }
    if (!line.overflowed(hash.tag())) break;
  }
  return {};
}

NameBucket* NameTable::overflow(NameHash hash) {
  std::size_t at = hash.home(bucket_count_);
  for (; bucket(at).empty_slots() == 0; at = next(at)) bucket(at).count_overflow(hash.tag(), 1);
  return &bucket(at);
}

void NameTable::search_and_erase(NameHash hash, std::uint32_t number) {
  for (std::size_t at = hash.home(bucket_count_);; at = next(at)) {
    NameBucket& line = bucket(at);
    for (unsigned slots = line.slots_with(hash.tag()); slots != 0; slots &= slots - 1) {
      if (line.entry(std::countr_zero(slots)) == hash.toggle(number)) return line.clear(std::countr_zero(slots));
    }
    line.count_overflow(hash.tag(), -1);
  }
}

NameTable::Found NameTable::add_page(Arena::Ref run, std::uint32_t offset) {
  std::uint32_t number = first_free_;
  if (free_count_ > 0) {
    first_free_ = static_cast<std::uint32_t>(page(number).run);
    if (--free_count_ > 0) prefetch_line(&page(first_free_));
  } else {
    if (page_count_ == page_frames_.size() * frame_lines) resize(page_frames_, page_frames_.size() + 1, arena_);
    number = page_count_++;
    prefetch_line(&page(number) + 4);
  }
  return {new (&page(number)) NamePage{.run = run, .held = 0, .offset = offset}, number, 0};
}

std::vector<NamePage> NameTable::copy_pages() const {
  std::vector<NamePage> pages;
  pages.reserve(page_count_);
  for (const NamePage* frame : page_frames_) {
    pages.insert(pages.end(), frame, frame + std::min(frame_lines, page_count_ - pages.size()));
  }
  return pages;
}

void NameTable::grow(std::size_t names) {
  rebuild(std::max(names / (frame_lines * max_bucket_load), bucket_frames_.size() * 8 / 5) + 1);
}

void NameTable::rebuild(std::size_t frames) {
  resize(bucket_frames_, frames, arena_);
  for (NameBucket* frame : bucket_frames_) std::memset(frame, 0, frame_bytes);
  bucket_count_ = frames * frame_lines;
  removed_since_rebuild_ = 0;
  const auto visit_names = [&](std::uint32_t number, auto visit) {
    const NamePage& from = page(number);
    for (unsigned used = from.used(); used != 0; used &= used - 1) visit(from.names[std::countr_zero(used)]);
  };
  // The names of a few pages are probed together, so that the waits for their buckets overlap.
  constexpr std::uint32_t pages_at_once = 8;
  std::array<std::pair<Probe, std::uint32_t>, std::size_t{pages_at_once} * NamePage::size> probes;
  size_ = 0;
  for (std::uint32_t first = 0; first < page_count_; first += pages_at_once) {
    std::size_t count = 0;
    for (std::uint32_t number = first; number < std::min(first + pages_at_once, page_count_); ++number) {
      visit_names(number, [&](BlockName name) { probes[count++] = {probe(name), number}; });
    }
    for (const auto& [probe, number] : std::span(probes).first(count)) insert(probe, number);
  }
}

void NameTable::compact() {
  std::uint32_t live_pages = 0;
  for_each_page([&](const NamePage& from, std::uint32_t) { page(live_pages++) = from; });
  page_count_ = live_pages;
  free_count_ = 0;
  resize(page_frames_, (live_pages + frame_lines - 1) / frame_lines, arena_);
  rebuild(size_ / (frame_lines * settled_bucket_load) + 1);
  page_frames_.shrink_to_fit();
  bucket_frames_.shrink_to_fit();
}

void NameTable::clear() {
  page_count_ = 0;
  size_ = 0;
  compact();
}

std::size_t NameTable::memory_bytes() const {
  return (bucket_frames_.size() + page_frames_.size()) * frame_bytes +
         (bucket_frames_.capacity() + page_frames_.capacity()) * sizeof(void*);
}

}  // namespace kvatlas
