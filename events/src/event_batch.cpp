#include "events/event_batch.hpp"

namespace kvatlas {

void EventBatch::count_stored(Tier tier, std::optional<BlockName> parent, std::size_t count) {
  if (count == 0) return;
  if (ends_with(Kind::stored, tier) && parent == blocks_.back().name) {
    events_.back().count += count;
  } else {
    events_.push_back({Kind::stored, tier, parent, count});
  }
}

void EventBatch::count_names(Kind kind, Tier tier, std::size_t count) {
  if (ends_with(kind, tier)) {
    events_.back().count += count;
  } else if (count > 0) {
    events_.push_back({kind, tier, std::nullopt, count});
  }
}

void EventBatch::stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  count_stored(tier, parent, blocks.size());
  blocks_.insert(blocks_.end(), blocks.begin(), blocks.end());
}

void EventBatch::stored_by_name(Tier tier, std::span<const BlockName> names) {
  count_names(Kind::stored_by_name, tier, names.size());
  names_.insert(names_.end(), names.begin(), names.end());
}

void EventBatch::removed(Tier tier, std::span<const BlockName> names) {
  count_names(Kind::removed, tier, names.size());
  if (names.size() == 1) {
    names_.push_back(names.front());
  } else {
    names_.insert(names_.end(), names.begin(), names.end());
  }
}

void EventBatch::cleared() { events_.push_back({Kind::cleared, Tier::device, std::nullopt, 0}); }

void EventBatch::cleared_tier(Tier tier) { events_.push_back({Kind::cleared_tier, tier, std::nullopt, 0}); }

std::span<StoredBlock> EventBatch::add_stored(Tier tier, std::optional<BlockName> parent, std::size_t count) {
  count_stored(tier, parent, count);
  blocks_.resize(blocks_.size() + count);
  return std::span(blocks_).last(count);
}

std::span<BlockName> EventBatch::add_names(Kind kind, Tier tier, std::size_t count) {
  count_names(kind, tier, count);
  names_.resize(names_.size() + count);
  return std::span(names_).last(count);
}

void EventBatch::play(EventSink& sink) const {
  const StoredBlock* blocks = blocks_.data();
  const BlockName* names = names_.data();
  for (const Event& event : events_) {
    switch (event.kind) {
      case Kind::stored:
        sink.stored(event.tier, event.parent, {blocks, event.count});
        blocks += event.count;
        break;
      case Kind::stored_by_name:
        sink.stored_by_name(event.tier, {names, event.count});
        names += event.count;
        break;
      case Kind::removed:
        sink.removed(event.tier, {names, event.count});
        names += event.count;
        break;
      case Kind::cleared:
        sink.cleared();
        break;
      case Kind::cleared_tier:
        sink.cleared_tier(event.tier);
        break;
    }
  }
}

void EventBatch::reserve(std::size_t bytes) {
  events_.reserve(bytes / sizeof(Event));
  blocks_.reserve(bytes / sizeof(StoredBlock));
  names_.reserve(bytes / sizeof(BlockName));
}

void EventBatch::reset() {
  events_.clear();
  blocks_.clear();
  names_.clear();
}

std::size_t EventBatch::size_bytes() const {
  return events_.size() * sizeof(Event) + blocks_.size() * sizeof(StoredBlock) + names_.size() * sizeof(BlockName);
}

}  // namespace kvatlas
