#include "indexer/src/name_table.hpp"

namespace kvatlas {

NameTable::Handle NameTable::add_page(Run* run, std::uint32_t offset) {
  Handle handle = 0;
  if (free_pages_.empty()) {
    if (page_count_ == chunks_.size() * chunk_pages) {
      chunks_.push_back(std::make_unique_for_overwrite<std::array<NamePage, chunk_pages>>());
    }
    handle = static_cast<Handle>(page_count_++ * NamePage::size);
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

void NameTable::rebuild(std::size_t names) {
  std::size_t count = 3;
  while (count * max_bucket_load < names) count *= 2;
  buckets_ = std::vector<Bucket>();  // freed first, so that the new table can take its place
  buckets_.resize(count);
  size_ = 0;
  for_each_page([this](const NamePage& from, Handle first) {
    for (unsigned used = from.used(); used != 0; used &= used - 1) {
      const auto index = static_cast<unsigned>(std::countr_zero(used));
      insert(hash(from.names[index]), first + index);
    }
  });
}

void NameTable::compact() {
  const std::size_t live_pages = page_count_ - free_pages_.size();
  Handle to = 0;
  for_each_page([&](const NamePage& from, Handle) {
    page(to) = from;
    to += NamePage::size;
  });
  page_count_ = live_pages;
  chunks_.resize((live_pages + chunk_pages - 1) / chunk_pages);
  chunks_.shrink_to_fit();
  free_pages_ = std::vector<Handle>();
  rebuild(size_);
}

std::size_t NameTable::memory_bytes() const {
  return buckets_.capacity() * sizeof(Bucket) + chunks_.size() * (chunk_pages * sizeof(NamePage) + 3 * sizeof(void*)) +
         free_pages_.capacity() * sizeof(Handle);
}

}  // namespace kvatlas
