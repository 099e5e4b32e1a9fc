// Moves cached prefixes to where they will be needed, by ordering fetches that no request waits for.
//
// A drained source hands its live conversations to its siblings, and a source that joins gets its pool's hot prefixes.
// Both come from this replica's history, so each replica moves what it has routed. Only sources with peers take part.
//
// It is thread-safe and reads no clock.
#pragma once

#include <deque>

#include "routing/fleet.hpp"
#include "routing/select/selector.hpp"

namespace kvatlas {

class Handover {
 public:
  /// For each source that is emptied or filled. Its link also has to carry the fetches of requests.
  static constexpr std::size_t max_open_fetches = 2;

  /// Both must outlive it.
  Handover(const Fleet& fleet, Selector& selector) : fleet_(fleet), selector_(selector) {}

  /// Call it about ten times a second, and after a source has been drained.
  void advance(Time now);
  /// The conversations of a drained source that have yet to arrive elsewhere.
  std::size_t moving(SourceId source) const;

 private:
  struct Move {
    bool is_drain = false;
    std::deque<std::vector<LocalHash>> waiting;
    std::vector<std::shared_ptr<Fetch>> open;
    /// For a drain: the source's stored blocks when its conversations were last listed, and when that was.
    std::optional<std::uint64_t> listed_at_blocks;
    Time listed;
  };

  void list_hot_prefixes(const FleetSource& source, Move& move) const;
  void list_conversations(const FleetSource& source, Move& move, Time now) const;
  void order_fetches(const FleetPool& pool, const FleetSource& source, Move& move, Time now) const;

  const Fleet& fleet_;
  Selector& selector_;
  mutable std::mutex mutex_;
  /// One for each source with peers that is drained or has been in service.
  std::map<SourceId, Move> moves_;
};

}  // namespace kvatlas
