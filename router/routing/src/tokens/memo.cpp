#include "routing/tokens/memo.hpp"

namespace kvatlas {
namespace {

/// Four times the catalog's usual limit, so it is reached only after thousands of models have come and gone.
constexpr std::size_t max_models = 4096;
/// The nodes of the list and the map.
constexpr std::size_t bytes_per_slot = 160;

}  // namespace

TokenMemo::Slot::Slot(std::uint64_t its_key, MemoEntry its_entry, std::atomic<std::size_t>& total_bytes)
    : key(its_key),
      entry(std::move(its_entry)),
      charge(total_bytes, bytes_per_slot + (entry.short_chat ? std::span(entry.short_chat->tokens).size_bytes() : 0)) {}

std::optional<MemoEntry> TokenMemo::find(std::uint64_t key) {
  const std::lock_guard lock(mutex_);
  const auto found = by_key_.find(key);
  if (found == by_key_.end()) return std::nullopt;
  slots_.splice(slots_.end(), slots_, found->second);
  return found->second->entry;
}

void TokenMemo::put(std::uint64_t key, MemoEntry entry) {
  const std::lock_guard lock(mutex_);
  const auto [place, is_new] = by_key_.try_emplace(key);
  if (!is_new) slots_.erase(place->second);
  place->second = slots_.emplace(slots_.end(), key, std::move(entry), bytes_);
  while (bytes_ > max_bytes_ && !slots_.empty()) {
    by_key_.erase(slots_.front().key);
    slots_.pop_front();
  }
}

std::shared_ptr<const RememberedPrompt> TokenMemo::remember(std::uint64_t key, const Prompt& prompt,
                                                            const Hashing& hashing, const RememberedPrompt* earlier) {
  auto remembered = std::make_shared<const RememberedPrompt>(prompt, hashing, earlier, bytes_);
  put(key, {.prompt = remembered});
  return remembered;
}

std::shared_ptr<EditTrust> TokenMemo::trust_of(const std::string& model) {
  const std::lock_guard lock(mutex_);
  if (const auto found = models_.find(model); found != models_.end()) return found->second;
  if (models_.size() == max_models) models_.clear();
  return models_[model] = std::make_shared<EditTrust>(model);
}

MemoStats TokenMemo::stats(Time now) const {
  MemoStats stats{bytes_};
  const std::lock_guard lock(mutex_);
  for (const auto& [model, trust] : models_) {
    if (std::string difference = trust->difference(now); !difference.empty()) {
      stats.differences[model] = std::move(difference);
    }
  }
  return stats;
}

}  // namespace kvatlas
