// The readers' side of the tree: the walk that scores every source.
#include <algorithm>
#include <cstring>
#include <shared_mutex>
#include <utility>

#include "prefetch.hpp"
#include "run_tree.hpp"

namespace kvatlas {
namespace {

// A run is seldom in the cache, and is too short for the processor's own prefetching to get going.
constexpr std::size_t prefetched_blocks = 128;

std::uint32_t common_prefix(const LocalHash* run, const LocalHash* prompt, std::size_t most) {
  std::size_t count = 0;
  for (const std::size_t stride : {64, 8}) {
    while (count + stride <= most && std::memcmp(run + count, prompt + count, stride * sizeof(LocalHash)) == 0) {
      count += stride;
    }
  }
  while (count < most && run[count] == prompt[count]) ++count;
  return static_cast<std::uint32_t>(count);
}

/// The scores so far. A source is still walking while its `disk` equals the depth, and it is then in the first tier
/// whose score does too. The walk never goes back up, because engines do not.
class Tally {
 public:
  Tally(std::span<const RunTree::SourceEntry> sources, std::vector<Match>& matches)
      : sources_(sources), matches_(matches), scratch_(own_scratch()) {
    scratch_.first_row += scratch_.rows.size() + 1;
    if (scratch_.rows.size() < sources.size()) scratch_.rows.resize(sources.size());
    scratch_.in_lower_tiers.clear();
    scratch_.matched.clear();
  }

  // These take a run of which `length` blocks match, and return whether some source holds all of those.

  bool start(std::span<const Hold> holds, std::uint32_t length) {
    matches_.resize(holds.size());
    Match* const matches = matches_.data();
    const RunTree::SourceEntry* const sources = sources_.data();
    std::uint64_t* const rows = scratch_.rows.data();
    const std::uint64_t first_row = scratch_.first_row;
    // Every worker may hold a system prompt, so the plain case has a loop of its own: one hold, on the device.
    std::size_t at = 0;
    std::uint32_t longest = 0;
    for (; at < holds.size(); ++at) {
      const Hold hold = holds[at];
      const auto slot = static_cast<std::size_t>(slot_of(hold.holder));
      if ((static_cast<std::uint32_t>(tier_of(hold.holder)) | hold.begin) != 0 || !sources[slot].visible) break;
      const std::uint32_t reached = std::min<std::uint32_t>(hold.end, length);
      longest = std::max(longest, reached);
      matches[at] = {sources[slot].id, reached, reached, reached};
      rows[slot] = first_row + at;
    }
    if (at > 0 && at < holds.size() && slot_of(holds[at].holder) == slot_of(holds[at - 1].holder)) --at;
    bool walking = longest == length;
    std::size_t count = at;
    while (at < holds.size()) {
      const std::span<const Hold> own = next_slot(holds, at);
      const auto slot = static_cast<std::size_t>(slot_of(own.front().holder));
      if (!sources[slot].visible) continue;
      matches[count] = {sources[slot].id};
      walking |= advance(matches[count], own, 0, length);
      if (matches[count].disk > 0) rows[slot] = first_row + count++;
    }
    matches_.resize(count);
    return walking;
  }

  bool go_on(std::span<const Hold> holds, std::uint32_t depth, std::uint32_t length) {
    bool walking = false;
    for (std::size_t at = 0; at < holds.size();) {
      const std::span<const Hold> own = next_slot(holds, at);
      Match* const match = match_of(slot_of(own.front().holder));
      if (match != nullptr && match->disk == depth) walking |= advance(*match, own, depth, length);
    }
    return walking;
  }

  /// Lower tiers serve only whole groups of blocks.
  void cut_to_whole_groups() {
    for (const SourceSlot slot : scratch_.in_lower_tiers) {
      Match& match = *match_of(slot);
      const auto& group_blocks = sources_[static_cast<std::size_t>(slot)].group_blocks;
      match.host = std::max(match.device, match.host - match.host % group_blocks[1]);
      match.disk = std::max(match.host, match.disk - match.disk % std::max(group_blocks[1], group_blocks[2]));
    }
  }

  /// Cuts the scores of hybrid models' sources back to their last resume points. `holds_at(blocks)` must return the
  /// holds on the resume point after that many blocks of the prompt. It is called with `depth` and then ever fewer.
  template <typename HoldsAt>
  void cut_to_resume_points(std::uint32_t depth, HoldsAt holds_at) {
    std::vector<Resumption>& found = scratch_.resumptions;
    found.assign(matches_.size(), {});
    std::size_t open = 0;
    for (const SourceSlot slot : scratch_.matched) {
      const RunTree::SourceEntry& source = sources_[static_cast<std::size_t>(slot)];
      if (!source.is_hybrid()) continue;
      found[match_of(slot) - matches_.data()].source = &source;
      ++open;
    }
    for (; depth > 0 && open > 0; --depth) {
      for (const Hold& hold : holds_at(depth)) {
        const Match* const match = match_of(slot_of(hold.holder));
        if (match == nullptr || hold.begin != 0) continue;
        Resumption& own = found[match - matches_.data()];
        const std::array held{match->device, match->host, match->disk};
        const bool was_open = own.source != nullptr && own.blocks[0] == 0;
        // A point in host memory also ends a prefix that is partly on disk. One on the device serves the device alone.
        const auto first = static_cast<std::size_t>(tier_of(hold.holder));
        for (std::size_t tier = first; tier < (first == 0 ? 1 : tier_count); ++tier) {
          if (own.blocks[tier] == 0 && depth <= held[tier]) own.blocks[tier] = depth;
        }
        if (was_open && own.blocks[0] != 0) --open;
      }
    }
    for (std::size_t row = 0; row < found.size(); ++row) {
      if (found[row].source != nullptr) cut(matches_[row], found[row]);
    }
  }

  void drop_empty() {
    std::erase_if(matches_, [](const Match& match) { return match.disk == 0; });
  }
  bool used_lower_tiers() const { return !scratch_.in_lower_tiers.empty(); }

  /// Call it after start() if cut_to_resume_points() is to follow.
  void note_sources(std::span<const Hold> holds) {
    for (std::size_t at = 0; at < holds.size();) {
      const SourceSlot slot = slot_of(next_slot(holds, at).front().holder);
      if (match_of(slot) != nullptr) scratch_.matched.push_back(slot);
    }
  }

 private:
  /// For each tier, the last resume point within a source's prefix. `source` is null if it needs none.
  struct Resumption {
    const RunTree::SourceEntry* source = nullptr;
    std::array<std::uint32_t, tier_count> blocks{};
  };

  static void cut(Match& match, const Resumption& points) {
    std::array scores{match.device, match.host, match.disk};
    std::uint32_t held_above = 0;
    std::uint32_t score_above = 0;
    for (std::size_t tier = 0; tier < tier_count; ++tier) {
      // A tier without resume points counts for what it adds to the prefix.
      const std::uint32_t added = scores[tier] > held_above ? scores[tier] : 0;
      held_above = scores[tier];
      score_above = std::max(score_above, points.source->needs_resume_points[tier] ? points.blocks[tier] : added);
      scores[tier] = score_above;
    }
    match = {match.source, scores[0], scores[1], scores[2]};
  }

  struct Scratch {
    /// By slot: first_row plus its place among the matches. Smaller numbers are left from earlier lookups.
    std::vector<std::uint64_t> rows;
    std::uint64_t first_row = 0;
    std::vector<SourceSlot> in_lower_tiers;
    std::vector<SourceSlot> matched;
    std::vector<Resumption> resumptions;
  };

  static Scratch& own_scratch() {
    thread_local Scratch scratch;
    return scratch;
  }

  /// The holds of one slot, from `at` on.
  static std::span<const Hold> next_slot(std::span<const Hold> holds, std::size_t& at) {
    const std::size_t first = at++;
    while (at < holds.size() && slot_of(holds[at].holder) == slot_of(holds[first].holder)) ++at;
    return holds.subspan(first, at - first);
  }

  Match* match_of(SourceSlot slot) const {
    const std::uint64_t row = scratch_.rows[static_cast<std::size_t>(slot)];
    return row < scratch_.first_row ? nullptr : &matches_[row - scratch_.first_row];
  }

  bool advance(Match& match, std::span<const Hold> own, std::uint32_t depth, std::uint32_t length) {
    const Hold& hold = own.front();
    if (own.size() > 1 || tier_of(hold.holder) != Tier::device || match.device != depth) [[unlikely]] {
      return advance_through_tiers(match, own, depth, length);
    }
    const std::uint32_t reached = hold.begin == 0 ? std::min<std::uint32_t>(hold.end, length) : 0;
    match.device = match.host = match.disk = depth + reached;
    return reached == length;
  }

  bool advance_through_tiers(Match& match, std::span<const Hold> own, std::uint32_t depth, std::uint32_t length);

  std::span<const RunTree::SourceEntry> sources_;
  std::vector<Match>& matches_;
  Scratch& scratch_;
};

bool Tally::advance_through_tiers(Match& match, std::span<const Hold> own, std::uint32_t depth, std::uint32_t length) {
  std::uint32_t reached = 0;
  const auto extend = [&](Tier tier) {
    for (const Hold& hold : own) {
      if (tier_of(hold.holder) == tier && hold.begin <= reached &&
          reached < std::min<std::uint32_t>(hold.end, length)) {
        reached = std::min<std::uint32_t>(hold.end, length);
        return true;
      }
    }
    return false;
  };
  const bool on_device = match.device == depth;
  if (on_device) {
    extend(Tier::device);
    match.device = depth + reached;
  }
  if (match.host == depth) {
    extend(Tier::host);
    match.host = depth + reached;
  }
  while (extend(Tier::host) || extend(Tier::disk)) {
  }
  match.disk = depth + reached;
  if (on_device && match.disk > match.device) scratch_.in_lower_tiers.push_back(slot_of(own.front().holder));
  return reached == length;
}

/// A conversation is a chain of runs, one for each turn. While one is compared, this fetches the run four turns on, and
/// the blocks of the run two turns on, which an earlier call has fetched.
void prefetch_below(const Run& run, const Arena& arena) {
  const Arena::Ref next = run.branches.first();
  if (next == Arena::Ref::none) return;
  const Arena::Ref later = run.later_run.load(std::memory_order_relaxed);
  if (later == Arena::Ref::none) return prefetch_bytes(arena.at<Run>(next), 2 * sizeof(Run));
  prefetch_bytes(arena.at<Run>(later), sizeof(Run));
  const Arena::Ref second = arena.at<Run>(next)->branches.first();
  if (second == Arena::Ref::none) return;
  const Run& soon = *arena.at<Run>(second);
  const std::size_t blocks = std::min<std::size_t>(soon.size.load(std::memory_order_relaxed), prefetched_blocks);
  prefetch_bytes(soon.locals(arena), blocks * sizeof(LocalHash));
}

}  // namespace

bool RunTree::match(std::span<const LocalHash> hashes, std::vector<Match>& matches) const {
  const std::shared_lock guard(memory_.lock);
  const Arena& arena = memory_.arena;
  const Run* run = hashes.empty() ? nullptr : root_.branches.find(root_, 0, hashes.front(), arena);
  if (run == nullptr) {
    matches.clear();
    return hashes.empty();
  }
  Tally tally(sources_, matches);
  const std::uint32_t now = clock_.load(std::memory_order_relaxed);
  std::uint32_t depth = 0;
  bool walking = true;
  const Run* last = nullptr;
  Hold only;
  while (run != nullptr && walking) {
    const std::size_t most = std::min<std::size_t>(run->size.load(std::memory_order_acquire), hashes.size() - depth);
    const LocalHash* const locals = run->locals(arena);
    const std::span<const Hold> holds = run->holds.all(arena, only);
    prefetch_line(holds.data());
    prefetch_below(*run, arena);
    if (run->used.load(std::memory_order_relaxed) != now) run->used.store(now, std::memory_order_relaxed);
    const std::uint32_t length = common_prefix(locals, &hashes[depth], most);
    const bool goes_on = depth + length < hashes.size();
    last = std::exchange(run, goes_on ? run->branches.find(*run, length, hashes[depth + length], arena) : nullptr);
    walking = depth == 0 ? tally.start(holds, length) : tally.go_on(holds, depth, length);
    if (depth == 0 && hybrid_sources_ > 0) tally.note_sources(holds);
    depth += length;
  }
  tally.cut_to_whole_groups();
  if (hybrid_sources_ > 0) {
    tally.cut_to_resume_points(depth, [&](std::uint32_t blocks) {
      while (last->depth >= blocks) last = arena.at<Run>(last->parent);
      const Run* const point = last->branches.find(*last, blocks - last->depth, resume_hash, arena);
      return point != nullptr ? point->holds.all(arena, only) : std::span<const Hold>();
    });
  }
  if (hybrid_sources_ > 0 || tally.used_lower_tiers()) tally.drop_empty();
  return walking && depth == hashes.size();
}

}  // namespace kvatlas
