// Stores and removals. Each walks its names with the table's cache lines prefetched ahead, gathers neighbouring blocks
// into one stretch, and changes the tree once for each stretch.
#include "source_blocks.hpp"

#include <algorithm>

namespace kvatlas {
namespace {

// Far enough ahead to cover a miss to memory.
constexpr std::size_t prefetch_distance = 32;
// A removal also needs each name's page, which it shares with its neighbours, and which only its bucket can tell.
constexpr std::size_t page_distance = 16;
constexpr std::size_t page_step = 8;

BlockName name_in(BlockName name) { return name; }
BlockName name_in(const StoredBlock& block) { return block.name; }

template <typename Item>
void prefetch_start(const NameTable& table, std::span<const Item> items) {
  for (const Item& item : items.first(std::min(items.size(), prefetch_distance))) table.prefetch(name_in(item));
}

template <typename Item>
void prefetch_ahead(const NameTable& table, std::span<const Item> items, std::size_t at) {
  if (at + prefetch_distance < items.size()) table.prefetch(name_in(items[at + prefetch_distance]));
}

Place place_of(const NameTable::Found& found) {
  return {found.page->run, static_cast<std::uint32_t>(found.page->offset + found.index())};
}

std::uint64_t digest_at(Place place, BlockName name, Tier tier) {
  return block_digest(name, place.run->locals[place.offset], place.run->depth + place.offset, tier);
}

/// Adds a block to a stretch if it lies at either end.
bool grow(Stretch& stretch, Place place) {
  if (place.run != stretch.run) return false;
  if (place.offset + 1 == stretch.begin) {
    --stretch.begin;
  } else if (place.offset == stretch.end) {
    ++stretch.end;
  } else {
    return false;
  }
  return true;
}

Stretch stretch_at(Place place) { return {place.run, place.offset, place.offset + 1}; }

}  // namespace

SourceBlocks::~SourceBlocks() {
  for (Run* run : held_runs()) tree_.release_all(slot_, run);
  tree_.free_slot(slot_);
}

std::optional<LocalHash> SourceBlocks::local_of(BlockName name) const {
  const auto found = names_.find(name);
  if (!found) return std::nullopt;
  const Place place = place_of(found);
  return place.run->locals[place.offset];
}

bool SourceBlocks::prepare(std::optional<BlockName> parent, std::span<const StoredBlock> blocks) const {
  if (parent) names_.prefetch(*parent);
  prefetch_start(names_, blocks);
  return !parent || names_.find(*parent);
}

void SourceBlocks::hold_stretch(Tier tier, Stretch stretch) {
  if (stretch.begin == stretch.end) return;
  const Holder holder = holder_of(slot_, tier);
  if (stretch.run->starts_with_resume_point() && stretch.begin == 0) ++resume_points_[static_cast<std::size_t>(tier)];
  const Holds& holds = stretch.run->holds;
  if (holds.overlaps({holder, stretch.begin, stretch.end})) {
    for (std::uint32_t offset = stretch.begin; offset < stretch.end; ++offset) {
      if (holds.overlaps({holder, offset, offset + 1})) ++aliases_[{stretch.run, offset, tier}];
    }
  }
  tree_.hold(holder, stretch);
}

void SourceBlocks::release_stretch(Tier tier, Stretch stretch) {
  if (stretch.begin == stretch.end) return;
  if (stretch.run->starts_with_resume_point() && stretch.begin == 0) --resume_points_[static_cast<std::size_t>(tier)];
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
  const BlockName name = found.page->names[found.index()];
  const std::uint64_t bit = NamePage::bit(tier, found.index());
  if ((found.page->held & bit) != 0) return stored_again(tier, name);
  found.page->held |= bit;
  const Place place = place_of(found);
  gained(tier, 1, digest_at(place, name, tier));
  if (!grow(pending, place)) hold_stretch(tier, std::exchange(pending, stretch_at(place)));
}

// Names the blocks of one stretch, which are the first of `blocks`. `last` is the name before them, if any, and
// becomes the last one named. Returns how many it took.
std::size_t SourceBlocks::name_stretch(Tier tier, Stretch stretch, std::span<const StoredBlock> blocks,
                                       NameTable::Found& last) {
  const std::size_t count = stretch.end - stretch.begin;
  const std::uint32_t depth = stretch.run->depth + stretch.begin;
  Stretch pending;
  std::size_t at = 0;
  while (at < count) {
    const Place place{stretch.run, stretch.begin + static_cast<std::uint32_t>(at)};
    if (const auto found = names_.find(blocks[at].name)) {
      if (place_of(found) != place) break;
      prefetch_ahead(names_, blocks, at++);
      hold_found(tier, found, pending);
      last = found;
      continue;
    }

    // New names go after their parent's if there is room, and fill the page until one of them is known.
    const bool follows = last && last.page->run == place.run && last.index() + 1 < NamePage::size &&
                         (last.page->used() >> (last.index() + 1) & 1) == 0;
    const NameTable::Handle first = follows ? last.handle + 1 : names_.add_page(place.run, place.offset);
    NamePage& page = names_.page(first);
    const unsigned index = first % NamePage::size;
    const std::size_t room = std::countr_zero((page.used() | 1U << NamePage::size) >> index);
    const std::size_t most = std::min(room, count - at);
    unsigned added = 0;
    std::uint64_t digest = 0;
    for (; added < most; ++added, ++at) {
      const StoredBlock block = blocks[at];
      const std::uint64_t hash = NameTable::hash(block.name);
      if (names_.find(block.name, hash)) [[unlikely]] {
        break;
      }
      prefetch_ahead(names_, blocks, at);
      names_.insert(hash, first + added);
      page.names[index + added] = block.name;
      digest += block_digest(block.name, block.local, depth + static_cast<std::uint32_t>(at), tier);
    }
    page.held |= NamePage::bit(tier, index) * ((1U << added) - 1);
    gained(tier, added, digest);
    last = {&page, first + added - 1};
    if (!grow(pending, place)) hold_stretch(tier, std::exchange(pending, stretch_at(place)));
    pending.end = place.offset + added;
  }
  hold_stretch(tier, pending);
  return at;
}

std::size_t SourceBlocks::attach(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  if (!names_.reserve(blocks.size())) return 0;
  NameTable::Found last;
  Place place = tree_.root();
  if (parent) {
    last = names_.find(*parent);
    place = place_of(last);
    ++place.offset;
  }
  std::size_t taken = 0;
  while (taken < blocks.size()) {
    const Stretch stretch = tree_.follow(place, blocks.subspan(taken));
    const std::size_t named = name_stretch(tier, stretch, blocks.subspan(taken), last);
    taken += named;
    if (named < stretch.end - stretch.begin) {
      tree_.prune(stretch.run);
      break;
    }
    place = {stretch.run, stretch.end};
  }
  return taken;
}

void SourceBlocks::hold(Tier tier, std::span<const BlockName> names) {
  prefetch_start(names_, names);
  Stretch pending;
  for (std::size_t at = 0; at < names.size(); ++at) {
    prefetch_ahead(names_, names, at);
    if (const auto found = names_.find(names[at])) {
      hold_found(tier, found, pending);
    } else {
      stored_unknown(tier, names[at]);
    }
  }
  hold_stretch(tier, pending);
}

void SourceBlocks::release(Tier tier, std::span<const BlockName> names) {
  prefetch_start(names_, names);
  Stretch pending;
  std::uint64_t released = 0;
  std::uint64_t digest = 0;
  for (std::size_t at = 0; at < names.size(); ++at) {
    prefetch_ahead(names_, names, at);
    if (at % page_step == 0 && at + page_distance < names.size()) names_.prefetch_page(names[at + page_distance]);
    const BlockName name = names[at];
    const std::uint64_t hash = NameTable::hash(name);
    const auto found = names_.find(name, hash);
    const std::uint64_t bit = NamePage::bit(tier, found.index());
    if (!found || (found.page->held & bit) == 0) [[unlikely]] {
      removed_unknown(tier, name);
      continue;
    }
    const Place place = place_of(found);
    found.page->held &= ~bit;
    if ((found.page->used() >> found.index() & 1) == 0) names_.erase(found, hash);
    ++released;
    digest += digest_at(place, name, tier);
    if (place.offset >= page_distance) prefetch_line(place.run->locals + place.offset - page_distance);
    // Evictions go on from here, often one block at a time.
    if (at + 1 == names.size() && found.index() > 0) names_.prefetch(found.page->names[found.index() - 1]);
    if (!grow(pending, place)) release_stretch(tier, std::exchange(pending, stretch_at(place)));
  }
  release_stretch(tier, pending);
  lost(tier, released, digest);
  names_.tidy(released);
  shrink_if_sparse(aliases_);
}

std::vector<Run*> SourceBlocks::held_runs() const {
  std::vector<Run*> runs;
  names_.for_each_page([&](const NamePage& page, NameTable::Handle) {
    if (runs.empty() || runs.back() != page.run) runs.push_back(page.run);
  });
  std::sort(runs.begin(), runs.end());
  runs.erase(std::unique(runs.begin(), runs.end()), runs.end());
  return runs;
}

void SourceBlocks::release_all() {
  for (Run* run : held_runs()) tree_.release_all(slot_, run);
  names_.clear();
  resume_points_ = {};
  aliases_ = decltype(aliases_)();
}

std::size_t SourceBlocks::memory_bytes() const {
  return sizeof(SourceBlocks) + names_.memory_bytes() + memory_of(aliases_) + unresolved_bytes();
}

}  // namespace kvatlas
