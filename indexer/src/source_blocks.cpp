// Stores and removals. Each walks its names with the table's cache lines prefetched ahead, gathers neighbouring blocks
// into one stretch, and changes the tree once for each stretch.
#include "source_blocks.hpp"

#include <algorithm>

namespace kvatlas {
namespace {

constexpr std::size_t two_pages = std::size_t{2} * NamePage::size;

/// Joins two stretches if they touch.
bool join(Stretch& stretch, Stretch more) {
  if (more.run != stretch.run || (more.end != stretch.begin && more.begin != stretch.end)) return false;
  stretch = {more.run, std::min(stretch.begin, more.begin), std::max(stretch.end, more.end)};
  return true;
}

}  // namespace

SourceBlocks::~SourceBlocks() {
  for (Run* run : held_runs()) tree_.release_all(slot_, run);
  tree_.free_slot(slot_);
}

std::optional<LocalHash> SourceBlocks::local_of(BlockName name) const {
  const auto found = names_.find(name);
  if (!found) return std::nullopt;
  const Place place = place_of(found);
  return place.run->locals(tree_.arena())[place.offset];
}

bool SourceBlocks::prepare(std::optional<BlockName> parent, std::span<const StoredBlock> blocks) const {
  constexpr std::size_t first_blocks = 16;
  if (parent && !is_latest(*parent)) names_.probe(*parent);
  for (const StoredBlock& block : blocks.first(std::min(blocks.size(), first_blocks))) names_.probe(block.name);
  return !parent || find_parent(*parent);
}

void SourceBlocks::hold_stretch(Tier tier, Stretch stretch) {
  if (stretch.begin == stretch.end) return;
  const Holder holder = holder_of(slot_, tier);
  if (stretch.run->starts_with_resume_point && stretch.begin == 0) ++resume_points_[static_cast<std::size_t>(tier)];
  const auto is_held = [&](Stretch part) { return part.run->holds.overlaps(part.held_by(holder), tree_.arena()); };
  if (is_held(stretch)) {
    for (std::uint32_t offset = stretch.begin; offset < stretch.end; ++offset) {
      if (is_held({stretch.run, offset, offset + 1})) ++aliases_[{stretch.run, offset, tier}];
    }
  }
  tree_.hold(holder, stretch);
}

void SourceBlocks::release_stretch(Tier tier, Stretch stretch) {
  if (stretch.begin == stretch.end) return;
  if (stretch.run->starts_with_resume_point && stretch.begin == 0) --resume_points_[static_cast<std::size_t>(tier)];
  const Holder holder = holder_of(slot_, tier);
  for (std::uint32_t offset = stretch.begin; offset < stretch.end && !aliases_.empty(); ++offset) {
    const auto alias = aliases_.find({stretch.run, offset, tier});
    if (alias == aliases_.end()) continue;
    if (--alias.value() == 0) aliases_.erase(alias);
    if (stretch.begin < offset) tree_.release(holder, {stretch.run, stretch.begin, offset});
    stretch.begin = offset + 1;
  }
  if (stretch.begin < stretch.end) tree_.release(holder, stretch);
}

void SourceBlocks::hold_found(Tier tier, const NameTable::Found& found, Stretch& pending) {
  const BlockName name = found.page->names[found.index];
  const unsigned bit = NamePage::in_tier(tier, 1U << found.index);
  if ((found.page->held & bit) != 0) return stored_again(tier, name);
  found.page->held |= bit;
  const auto [run, offset] = place_of(found);
  gained(tier, 1, block_digest(name, run->locals(tree_.arena())[offset], run->depth + offset, tier));
  if (const Stretch one{run, offset, offset + 1}; !join(pending, one)) hold_stretch(tier, std::exchange(pending, one));
}

// Puts the next names before `end` on one page, the first of them at `place`. It stops when the page is full or
// a name is known, and returns how many it took. They go after `latest_`, which is their parent, if there is room.
unsigned SourceBlocks::fill_page(Tier tier, Place place, const Storing& storing, std::size_t end) {
  const Arena::Ref run = Arena::ref_of(place.run);
  const bool follows = latest_ && latest_.page->run == run && latest_.index + 1 < NamePage::size &&
                       (latest_.page->used() >> (latest_.index + 1) & 1) == 0;
  const NameTable::Found first =
      follows ? NameTable::Found{latest_.page, latest_.number, latest_.index + 1} : names_.add_page(run, place.offset);
  NamePage& page = *first.page;
  const std::size_t room = std::countr_zero((page.used() | 1U << NamePage::size) >> first.index);
  const std::size_t most = std::min(room, end - storing.at);
  const std::uint32_t depth = place.run->depth + place.offset;
  std::uint64_t digest = 0;
  unsigned added = 0;
  const auto mark_added = [&] { page.held |= NamePage::in_tier(tier, ((1U << added) - 1) << first.index); };
  for (; added < most; ++added) {
    const StoredBlock block = storing.items[storing.at + added];
    const NameTable::Probe probe = storing.probe(added);
    if (probe.may_be_known()) [[unlikely]] {
      mark_added();
      if (names_.find(block.name)) break;
    }
    names_.insert(probe, first.number);
    page.names[first.index + added] = block.name;
    digest += block_digest(block.name, block.local, depth + added, tier);
  }
  mark_added();
  gained(tier, added, digest);
  if (added > 0) latest_ = {&page, first.number, first.index + added - 1};
  if (page.held == 0) names_.free_page(first);
  return added;
}

// Names the blocks of one stretch, which are the next to be stored. False if it stopped at a name of another place.
bool SourceBlocks::name_stretch(Tier tier, Stretch stretch, Storing& storing) {
  const std::size_t end = storing.at + stretch.end - stretch.begin;
  Stretch pending;
  // A source that stores one known block usually stores many, as when it copies a chain to a lower tier.
  for (bool expects_new = true; storing.at < end;) {
    storing.look_ahead();
    const Place place{stretch.run, stretch.end - static_cast<std::uint32_t>(end - storing.at)};
    if (const unsigned added = expects_new ? fill_page(tier, place, storing, end) : 0) {
      const Stretch named{place.run, place.offset, place.offset + added};
      if (!join(pending, named)) hold_stretch(tier, std::exchange(pending, named));
      storing.at += added;
      continue;
    }
    const NameTable::Found found = names_.find(storing.items[storing.at].name);
    expects_new = !found;
    if (!found) continue;
    if (place_of(found) != place) break;
    hold_found(tier, latest_ = found, pending);
    ++storing.at;
  }
  hold_stretch(tier, pending);
  return storing.at == end;
}

std::size_t SourceBlocks::attach(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  if (!names_.reserve(blocks.size())) return 0;
  Place place = tree_.root();
  if (parent) {
    place = place_of(find_parent(*parent));
    ++place.offset;
  } else {
    latest_ = {};
  }
  Storing storing(names_, blocks);
  while (storing.at < blocks.size()) {
    const Stretch stretch = tree_.follow(place, blocks.subspan(storing.at));
    if (!name_stretch(tier, stretch, storing)) {
      tree_.prune(stretch.run);
      break;
    }
    place = {stretch.run, stretch.end};
  }
  return storing.at;
}

void SourceBlocks::hold(Tier tier, std::span<const BlockName> names) {
  NameCursor cursor(names_, names);
  Stretch pending;
  for (std::size_t& at = cursor.at; at < names.size(); ++at) {
    cursor.look_ahead();
    if (const auto found = names_.find(names[at])) {
      hold_found(tier, found, pending);
    } else {
      stored_unknown(tier, names[at]);
    }
  }
  hold_stretch(tier, pending);
}

// Removes the next name, which has been found, and as many after it as are its neighbours on the page. vLLM removes a
// chain from its end, and SGLang from its start.
Stretch SourceBlocks::release_from_page(Tier tier, const NameTable::Found& found, const Removing& removing) {
  NamePage& page = *found.page;
  Run* const run = tree_.arena().at<Run>(page.run);
  const std::span<const BlockName> names = removing.items.subspan(removing.at);
  const unsigned held = page.held_by(tier);
  const auto is_at = [&](unsigned count, unsigned index) {
    return index < NamePage::size && count < names.size() && (held >> index & 1) != 0 &&
           page.names[index] == names[count];
  };
  const unsigned step = is_at(1, found.index + 1) ? 1 : -1U;
  unsigned count = 1;
  while (is_at(count, found.index + count * step)) ++count;
  const unsigned first = std::min(found.index, found.index + (count - 1) * step);
  page.held &= ~NamePage::in_tier(tier, ((1U << count) - 1) << first);

  const LocalHash* const locals = run->locals(tree_.arena()) + page.offset;
  if (page.offset >= two_pages) prefetch_line(locals - two_pages);
  const std::uint32_t depth = run->depth + page.offset;
  const unsigned still_used = page.used();
  std::uint64_t digest = 0;
  for (unsigned done = 0, index = found.index; done < count; ++done, index += step) {
    if ((still_used >> index & 1) == 0) names_.erase(removing.probe(done), found.number);
    digest += block_digest(names[done], locals[index], depth + index, tier);
  }
  lost(tier, count, digest);
  // Evictions go on from here, often one block at a time.
  if (count == names.size() && first > 0) names_.probe(page.names[first - 1]);
  if (page.held == 0) names_.free_page(found);
  return {run, page.offset + first, page.offset + first + count};
}

void SourceBlocks::release(Tier tier, std::span<const BlockName> names) {
  Removing removing(names_, names);
  Stretch pending;
  for (std::size_t& at = removing.at; at < names.size();) {
    removing.look_ahead();
    if (at + two_pages < names.size()) names_.prefetch_page(removing.probe(two_pages));
    const NameTable::Found found = names_.find(names[at]);
    if (!found || (found.page->held_by(tier) >> found.index & 1) == 0) [[unlikely]] {
      removed_unknown(tier, names[at++]);
      continue;
    }
    const Stretch released = release_from_page(tier, found, removing);
    at += released.end - released.begin;
    if (!join(pending, released)) release_stretch(tier, std::exchange(pending, released));
  }
  release_stretch(tier, pending);
  if (names_.tidy(names.size())) latest_ = {};
  shrink_if_sparse(aliases_);
}

std::vector<Run*> SourceBlocks::held_runs() const {
  std::vector<Run*> runs;
  names_.for_each_page([&](const NamePage& page, std::uint32_t) {
    Run* const run = tree_.arena().at<Run>(page.run);
    if (runs.empty() || runs.back() != run) runs.push_back(run);
  });
  std::sort(runs.begin(), runs.end());
  runs.erase(std::unique(runs.begin(), runs.end()), runs.end());
  return runs;
}

void SourceBlocks::release_all() {
  for (Run* run : held_runs()) tree_.release_all(slot_, run);
  names_.clear();
  latest_ = {};
  resume_points_ = {};
  aliases_ = decltype(aliases_)();
}

std::size_t SourceBlocks::memory_bytes() const {
  return sizeof(SourceBlocks) + names_.memory_bytes() + memory_of(aliases_) + unresolved_bytes();
}

}  // namespace kvatlas
