#pragma once

#include <kvatlas/events/event_sink.hpp>

#include <vector>

namespace kvatlas {

/// A list of events, to be played into another sink later. It is not thread-safe. reset() keeps its memory, so a batch
/// that is reused stops allocating.
///
/// Adjacent events are merged where that keeps their meaning: removals from one tier, and stores that continue one
/// chain. The index is much faster on merged removals than on the single-hash ones that vLLM sends.
class EventBatch final : public EventSink {
 public:
  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override;
  void stored_by_name(Tier tier, std::span<const BlockName> names) override;
  void removed(Tier tier, std::span<const BlockName> names) override;
  void cleared() override;
  void cleared_tier(Tier tier) override;

  /// As stored() and removed(), but the caller fills the returned blocks or names in place, before the next call.
  std::span<StoredBlock> add_stored(Tier tier, std::optional<BlockName> parent, std::size_t count);
  std::span<BlockName> add_removed(Tier tier, std::size_t count) { return add_names(Kind::removed, tier, count); }

  void play(EventSink& sink) const;

  /// Makes room for events of this size in all. Memory that is never written costs nothing.
  void reserve(std::size_t bytes);

  /// Forgets the events and keeps the memory.
  void reset();

  bool empty() const { return events_.empty(); }
  std::size_t event_count() const { return events_.size(); }
  /// How many blocks the events name in all.
  std::size_t block_count() const { return blocks_.size() + names_.size(); }
  std::size_t size_bytes() const;

 private:
  enum class Kind : std::uint8_t { stored, stored_by_name, removed, cleared, cleared_tier };
  struct Event {
    Kind kind;
    Tier tier;
    std::optional<BlockName> parent;
    std::size_t count;
  };

  bool ends_with(Kind kind, Tier tier) const {
    return !events_.empty() && events_.back().kind == kind && events_.back().tier == tier;
  }
  void count_stored(Tier tier, std::optional<BlockName> parent, std::size_t count);
  void count_names(Kind kind, Tier tier, std::size_t count);
  std::span<BlockName> add_names(Kind kind, Tier tier, std::size_t count);

  std::vector<Event> events_;
  std::vector<StoredBlock> blocks_;
  std::vector<BlockName> names_;
};

}  // namespace kvatlas
