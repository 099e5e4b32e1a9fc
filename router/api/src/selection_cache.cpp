#include "selection_cache.hpp"

namespace kvatlas::api {
namespace {

constexpr std::size_t max_entries = 4096;
constexpr std::size_t max_hashes = (32 << 20) / sizeof(LocalHash);
constexpr Duration keep_for = std::chrono::minutes(2);

}  // namespace

SelectionCache::Entry SelectionCache::remove(std::list<Entry>::iterator entry) {
  Entry removed = std::move(*entry);
  entries_.erase(entry);
  by_id_.erase(removed.id);
  hashes_ -= removed.selection.prompt.hashes.size();
  return removed;
}

void SelectionCache::put(const std::string& id, Selection selection, Time now) {
  selection.prompt.tokens = {};
  selection.prompt.images = std::vector<Image>();
  selection.prompt.other_forms = std::vector<BlockHashes>();
  const std::lock_guard lock(mutex_);
  if (const auto earlier = by_id_.find(id); earlier != by_id_.end()) remove(earlier->second);
  hashes_ += selection.prompt.hashes.size();
  by_id_[id] = entries_.insert(entries_.end(), {id, std::move(selection), now});
  while (entries_.size() > max_entries || hashes_ > max_hashes) remove(entries_.begin());
}

std::optional<SelectionCache::Selection> SelectionCache::take(const std::string& id, Time now) {
  const std::lock_guard lock(mutex_);
  const auto found = by_id_.find(id);
  if (found == by_id_.end()) return std::nullopt;
  Entry entry = remove(found->second);
  return now - entry.time <= keep_for ? std::optional(std::move(entry.selection)) : std::nullopt;
}

}  // namespace kvatlas::api
