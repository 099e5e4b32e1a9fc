#pragma once

#include <functional>

#include "events/event_batch.hpp"

namespace kvatlas::logs {

/// Passes events on in batches of about `max_blocks` blocks. An event is cut only if it is longer than
/// `max_event_blocks`.
class EventSplitter final : public EventSink {
 public:
  static constexpr std::size_t max_event_blocks = 1U << 16;

  EventSplitter(std::size_t max_blocks, std::function<void(const EventBatch&)> take)
      : max_blocks_(max_blocks), take_(std::move(take)) {}

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    in_pieces(blocks, [&](std::span<const StoredBlock> piece) {
      batch_.stored(tier, parent, piece);
      parent = piece.back().name;
    });
  }
  void stored_by_name(Tier tier, std::span<const BlockName> names) override {
    in_pieces(names, [&](std::span<const BlockName> piece) { batch_.stored_by_name(tier, piece); });
  }
  void removed(Tier tier, std::span<const BlockName> names) override {
    in_pieces(names, [&](std::span<const BlockName> piece) { batch_.removed(tier, piece); });
  }
  void cleared() override {
    make_room();
    batch_.cleared();
  }
  void cleared_tier(Tier tier) override {
    make_room();
    batch_.cleared_tier(tier);
  }

  /// The last batch, which is not passed on. It is empty only if there were no events.
  const EventBatch& rest() const { return batch_; }

 private:
  void make_room() {
    if (batch_.block_count() + batch_.event_count() < max_blocks_) return;
    take_(batch_);
    batch_.reset();
  }

  template <typename T, typename Add>
  void in_pieces(std::span<const T> items, Add add) {
    for (std::size_t count = 0; !items.empty(); items = items.subspan(count)) {
      make_room();
      count = std::min(items.size(), max_event_blocks);
      add(items.first(count));
    }
  }

  const std::size_t max_blocks_;
  const std::function<void(const EventBatch&)> take_;
  EventBatch batch_;
};

}  // namespace kvatlas::logs
