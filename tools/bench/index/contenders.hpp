// The indexes that this program plays itself. The peers' harness is in peers/.
#pragma once

#include <kvatlas/indexer/index.hpp>

#include <bit>

#include "events/event_batch.hpp"
#include "events/flat_map.hpp"
#include "recording.hpp"

namespace kvatlas::bench {

/// Fed as the service feeds it: a step's events are gathered in a batch, which is then applied.
class OurIndex {
 public:
  explicit OurIndex(std::uint32_t workers) {
    for (std::uint32_t id = 0; id < workers; ++id)
      sources_.push_back(index_.add_source(SourceId{id}, {.count_copies = true}));
  }

  void write(std::uint32_t worker, const Recording::Step& step, bool single_removals) {
    batch_.reset();
    if (single_removals) {
      for (const BlockName& name : step.removed) batch_.removed(Tier::device, {&name, 1});
    } else {
      batch_.removed(Tier::device, step.removed);
    }
    batch_.stored(Tier::device, step.parent, step.stored);
    batch_.play(*sources_[worker]);
  }

  /// Returns the checksum of the answer.
  std::uint64_t lookup(std::span<const LocalHash> hashes) const {
    thread_local std::vector<Match> matches;
    index_.match(hashes, matches);
    std::uint64_t checksum = 0;
    for (const Match& match : matches) checksum += score(static_cast<std::uint64_t>(match.source), match.device);
    return checksum;
  }

 private:
  Index index_;
  std::vector<std::unique_ptr<Index::Source>> sources_;
  EventBatch batch_;
};

/// The baseline: a hash entry for each block, with a bit for each of up to 64 workers. It has no locks, tiers, copies
/// or orphans, and uses the same fast table as the rest of the project.
class PlainIndex {
 public:
  explicit PlainIndex(std::uint32_t workers) : places_(workers) {}

  void write(std::uint32_t worker, const Recording::Step& step, bool /*single_removals*/) {
    auto& places = places_[worker];
    const std::uint64_t bit = std::uint64_t{1} << worker;
    for (const BlockName name : step.removed) {
      const auto place = places.find(name);
      auto holders = holders_.find(place->second);
      if ((holders.value() &= ~bit) == 0) holders_.erase(holders);
      places.erase(place);
    }
    std::uint64_t place = step.parent ? places.at(*step.parent) : 0;
    for (const StoredBlock& block : step.stored) {
      place = after(place, block.local);
      places[block.name] = place;
      holders_[place] |= bit;
    }
  }

  std::uint64_t lookup(std::span<const LocalHash> hashes) const {
    std::uint64_t checksum = 0;
    std::uint64_t place = 0;
    std::uint64_t matching = 0;
    for (std::uint32_t depth = 0; depth == 0 || matching != 0; ++depth) {
      const auto found = depth < hashes.size() ? holders_.find(place = after(place, hashes[depth])) : holders_.end();
      const std::uint64_t holders = found == holders_.end() ? 0 : found->second;
      for (std::uint64_t out = matching & ~holders; out != 0; out &= out - 1)
        checksum += score(std::countr_zero(out), depth);
      matching = depth == 0 ? holders : matching & holders;
    }
    return checksum;
  }

 private:
  static std::uint64_t after(std::uint64_t place, LocalHash local) {
    return mix(place) + static_cast<std::uint64_t>(local);
  }

  FlatMap<std::uint64_t, std::uint64_t> holders_;
  std::vector<FlatMap<BlockName, std::uint64_t>> places_;
};

}  // namespace kvatlas::bench
