// Our index as a contender. The peers' harness is in peers/.
#pragma once

#include <kvatlas/indexer/index.hpp>

#include "recording.hpp"

namespace kvatlas::bench {

class OurIndex {
 public:
  explicit OurIndex(std::uint32_t workers) {
    for (std::uint32_t id = 0; id < workers; ++id)
      sources_.push_back(index_.add_source(SourceId{id}, {.count_copies = true}));
  }

  void write(std::uint32_t worker, const Recording::Step& step, bool single_removals) {
    Index::Source& source = *sources_[worker];
    if (single_removals) {
      for (const BlockName& name : step.removed) source.removed(Tier::device, {&name, 1});
    } else if (!step.removed.empty()) {
      source.removed(Tier::device, step.removed);
    }
    source.stored(Tier::device, step.parent, step.stored);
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
};

}  // namespace kvatlas::bench
