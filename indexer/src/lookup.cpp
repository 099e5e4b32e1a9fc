// The readers' side of the tree: the walk that scores every source.
#include <algorithm>
#include <cstring>
#include <shared_mutex>

#include "indexer/src/run_tree.hpp"

namespace kvatlas {
namespace {

// A source whose prefix is unbroken so far.
struct Walker {
  Seat seat;
  /// The lowest tier that it has needed. The walk never goes back up, because engines do not.
  Tier tier;
  std::uint32_t device_end;
  std::uint32_t host_end;
};

std::uint32_t common_prefix(const LocalHash* a, const LocalHash* b, std::size_t most) {
  // The C library picks the widest vectors that this processor has.
  constexpr std::size_t stride = 32;
  std::size_t count = 0;
  // A run is seldom in the cache, and is too short for the processor's own prefetching to get going.
  constexpr std::size_t line = 8;
  constexpr std::size_t ahead = 8 * stride;
  for (std::size_t fetched = 0; count + stride <= most; count += stride) {
    for (; fetched < std::min(most, count + ahead); fetched += line) __builtin_prefetch(a + fetched);
    if (std::memcmp(a + count, b + count, stride * sizeof(LocalHash)) != 0) break;
  }
  while (count < most && a[count] == b[count]) ++count;
  return static_cast<std::uint32_t>(count);
}

/// Moves a walker through the first `length` blocks of a run, given its holds there. Returns how far it came.
std::uint32_t advance(Walker& walker, std::span<const Hold> holds, std::uint32_t depth, std::uint32_t length) {
  std::uint32_t reached = 0;
  const auto extend = [&](Tier tier) {
    for (const Hold& hold : holds) {
      if (tier_of(hold.holder) == tier && hold.begin <= reached && reached < hold.end) {
        reached = std::min(hold.end, length);
        return true;
      }
    }
    return false;
  };
  if (walker.tier == Tier::device) {
    extend(Tier::device);
    if (reached == length) return reached;
    walker.device_end = depth + reached;
    walker.tier = Tier::host;
  }
  if (walker.tier == Tier::host) {
    extend(Tier::host);
    if (reached == length) return reached;
    walker.host_end = depth + reached;
    walker.tier = Tier::disk;
  }
  while (reached < length && (extend(Tier::host) || extend(Tier::disk))) {
  }
  return reached;
}

Match score(const Walker& walker, std::uint32_t end, const RunTree::Occupant& occupant) {
  Match match{occupant.id, walker.tier == Tier::device ? end : walker.device_end,
              walker.tier == Tier::disk ? walker.host_end : end, end};
  if (match.device != match.disk) {
    const std::uint32_t host_group = occupant.group_blocks[1];
    const std::uint32_t disk_group = std::max(host_group, occupant.group_blocks[2]);
    match.host = std::max(match.device, match.host - match.host % host_group);
    match.disk = std::max(match.host, match.disk - match.disk % disk_group);
  }
  return match;
}

/// Takes the holds of `seat` from `rest`, with those of all earlier seats.
std::span<const Hold> take_holds(std::span<const Hold>& rest, Seat seat) {
  const auto earlier = [&](const Hold& hold) { return seat_of(hold.holder) < seat; };
  auto first = rest.begin();
  if (first != rest.end() && earlier(*first)) first = std::partition_point(first, rest.end(), earlier);
  auto last = first;
  while (last != rest.end() && seat_of(last->holder) == seat) ++last;
  rest = {last, rest.end()};
  return {first, last};
}

}  // namespace

bool RunTree::match(std::span<const LocalHash> hashes, std::vector<Match>& matches) const {
  matches.clear();
  if (hashes.empty()) return true;
  thread_local std::vector<Walker> scratch;
  std::vector<Walker>& walkers = scratch;
  walkers.clear();

  const std::shared_lock guard(lock_);
  const Run* run = branch(&root_, 0, hashes.front());
  if (run == nullptr) return false;
  for (const Hold& hold : run->holds.all()) {
    const Seat seat = seat_of(hold.holder);
    if (hold.begin == 0 && (walkers.empty() || walkers.back().seat != seat)) walkers.push_back({seat, Tier::device});
  }

  const auto finish = [&](const Walker& walker, std::uint32_t end) {
    const Occupant& occupant = occupants_[static_cast<std::size_t>(walker.seat)];
    const Match match = score(walker, end, occupant);
    if (occupant.visible && match.disk > 0) matches.push_back(match);
  };
  const std::uint32_t now = clock_.load(std::memory_order_relaxed);
  std::uint32_t depth = 0;
  while (run != nullptr && !walkers.empty()) {
    __builtin_prefetch(run->holds.all().data());
    __builtin_prefetch(run->newest_branch);
    if (run->newest_branch != nullptr) __builtin_prefetch(&run->newest_branch->parent_offset);
    if (run->used.load(std::memory_order_relaxed) != now) run->used.store(now, std::memory_order_relaxed);
    const std::uint32_t length =
        common_prefix(run->locals, &hashes[depth], std::min<std::size_t>(run->size, hashes.size() - depth));
    const Run* const next = depth + length < hashes.size() ? branch(run, length, hashes[depth + length]) : nullptr;
    if (next != nullptr) __builtin_prefetch(next->locals);

    std::span<const Hold> rest = run->holds.all();
    std::size_t kept = 0;
    for (Walker walker : walkers) {
      const std::uint32_t reached = advance(walker, take_holds(rest, walker.seat), depth, length);
      if (reached == length) {
        walkers[kept++] = walker;
      } else {
        finish(walker, depth + reached);
      }
    }
    walkers.resize(kept);
    depth += length;
    run = next;
  }
  for (const Walker& walker : walkers) finish(walker, depth);
  return !walkers.empty() && depth == hashes.size();
}

}  // namespace kvatlas
