// The radix index of one model: which sources hold which prefixes.
//
// Every method is thread-safe. Lookups run in parallel with each other and with writes, and do not wait for events to
// be applied. Writes take turns. A lookup may see part of an event.
#pragma once

#include <kvatlas/events/event_sink.hpp>
#include <kvatlas/events/hashing.hpp>

#include <array>
#include <functional>
#include <memory>
#include <vector>

namespace kvatlas {

/// The caller's own label for a source. Lookups answer with it.
enum class SourceId : std::uint32_t {};

/// A source's longest unbroken prefix, in blocks. `device` is the prefix on the device; `host` continues it through
/// host memory; `disk` continues that through host memory or disk. So device <= host <= disk. In a tier that needs
/// resume points (events/resume_point.hpp), the prefix is cut back to the last of them.
struct Match {
  SourceId source;
  std::uint32_t device = 0;
  std::uint32_t host = 0;
  std::uint32_t disk = 0;

  friend bool operator==(const Match&, const Match&) = default;
};

struct SourceOptions {
  /// Whether two stores of a block need two removals, as with vLLM.
  bool count_copies = false;
  /// How many blocks may wait for an unknown parent. The oldest go first.
  std::size_t max_orphan_blocks = std::size_t{1} << 17;
};

struct SourceCounts {
  /// The blocks that each tier holds now, without the orphans and the resume points.
  std::array<std::uint64_t, tier_count> blocks{};
  /// Blocks that wait for an unknown parent now.
  std::uint64_t orphan_blocks = 0;
  /// Equal to the publisher's digest exactly when both hold the same blocks.
  std::uint64_t digest = 0;

  // Running totals.
  std::uint64_t stored_blocks = 0;
  std::uint64_t removed_blocks = 0;
  std::uint64_t clears = 0;
  /// Blocks that arrived before their parent, and those of them that were given up at the limit.
  std::uint64_t orphaned_blocks = 0;
  std::uint64_t dropped_orphan_blocks = 0;
  /// Names in a removal or in a store by name that the source did not hold.
  std::uint64_t unknown_names = 0;
  /// Stores that were dropped because they put a known name under another prefix, such as a block under itself.
  std::uint64_t refused_stores = 0;
  /// Blocks forgotten to stay within the memory limit.
  std::uint64_t trimmed_blocks = 0;

  /// The resume points that the tiers hold now.
  std::uint64_t resume_points = 0;
};

/// A copy of an Index is another handle on the same one.
class Index {
 public:
  class Source;

  Index();

  /// Adds an empty source, which leaves the index when it is destroyed. It may outlive this object.
  std::unique_ptr<Source> add_source(SourceId id, const SourceOptions& options = {});

  /// Fills `matches`, in no particular order, with every source that holds at least the first block.
  void match(std::span<const LocalHash> hashes, std::vector<Match>& matches) const;

  /// The same from tokens, which are hashed only as far as some source matches.
  void match(std::span<const Token> tokens, std::uint32_t block_size, HashSeed seed, std::vector<Match>& matches) const;

  /// The memory that the tree and its sources have allocated.
  std::size_t memory_bytes() const;

  /// Forgets about this share (0 to 1) of the blocks: those least recently stored or matched.
  void forget_coldest(double share);

 private:
  struct Shared;
  std::shared_ptr<Shared> shared_;
};

/// One cache in the index. Feed it that cache's events.
class Index::Source : public EventSink {
 public:
  /// Swaps in the state that `play` builds from empty. Lookups see the old state until the new one is whole.
  virtual void replace(const std::function<void(EventSink&)>& play) = 0;

  /// Plays events that bring an empty source with the same options to this state, copies and orphans included.
  virtual void dump(EventSink& sink) const = 0;

  /// Says that each tier keeps blocks in aligned groups of this many, and serves only whole groups.
  virtual void set_group_blocks(const std::array<std::uint32_t, tier_count>& group_blocks) = 0;

  /// Says in which tiers a hit must end at a resume point.
  virtual void set_needs_resume_points(const std::array<bool, tier_count>& /*tiers*/) {}

  virtual SourceCounts counts() const = 0;
};

}  // namespace kvatlas
