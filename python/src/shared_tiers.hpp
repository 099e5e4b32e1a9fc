// Lets an engine's own events share a publisher with a block manager's. It is not thread-safe.
//
// That publisher counts copies, and both sides may have blocks in one tier. So this passes on one store and one removal
// for each block, however often the engine repeats itself, and turns a clear into the removal of the engine's own
// blocks.
#pragma once

#include <kvatlas/events/event_sink.hpp>

#include <map>
#include <vector>

#include "events/flat_map.hpp"

namespace kvatlas::python {

class SharedTiers final : public EventSink {
 public:
  explicit SharedTiers(EventSink& out) : out_(out) {}

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    FlatSet<BlockName>& held = held_[tier];
    for (std::size_t first = 0, end = 0; first < blocks.size(); first = ++end) {
      while (end < blocks.size() && held.insert(blocks[end].name).second) ++end;
      if (end == first) continue;
      out_.stored(tier, first == 0 ? parent : std::optional(blocks[first - 1].name),
                  blocks.subspan(first, end - first));
    }
  }

  void stored_by_name(Tier tier, std::span<const BlockName> names) override {
    const auto added = those(names, [&held = held_[tier]](BlockName name) { return held.insert(name).second; });
    if (!added.empty()) out_.stored_by_name(tier, added);
  }

  void removed(Tier tier, std::span<const BlockName> names) override {
    const auto gone = those(names, [&held = held_[tier]](BlockName name) { return held.erase(name) > 0; });
    if (!gone.empty()) out_.removed(tier, gone);
  }

  void cleared() override {
    for (const auto& [tier, held] : held_) cleared_tier(tier);
  }

  void cleared_tier(Tier tier) override {
    removed(tier, std::vector<BlockName>(held_[tier].begin(), held_[tier].end()));
  }

 private:
  static std::vector<BlockName> those(std::span<const BlockName> names, auto changes) {
    std::vector<BlockName> chosen;
    for (const BlockName name : names) {
      if (changes(name)) chosen.push_back(name);
    }
    return chosen;
  }

  EventSink& out_;
  std::map<Tier, FlatSet<BlockName>> held_;
};

}  // namespace kvatlas::python
