// The rare operations that read all of a source's blocks: dumping them, and forgetting the cold ones.
#include <algorithm>
#include <map>

#include "events/tree_dump.hpp"
#include "source_blocks.hpp"

namespace kvatlas {
namespace {

struct Named {
  std::uint32_t offset;
  unsigned tiers;
  BlockName name;
};

// What a dump needs of one run: the names in it, and as many blocks as those and the runs below it need.
struct RunPart {
  std::vector<Named> names;
  std::uint32_t length = 0;
  std::vector<BlockName> dumped_as;
};

// Parents come first, since they are less deep.
struct ByDepth {
  bool operator()(const Run* a, const Run* b) const {
    return a->depth != b->depth ? a->depth < b->depth : std::less<>()(a, b);
  }
};

SourceBlocks::Warmth warmth_of(const NamePage& page, const Arena& arena) {
  const Run& run = *arena.at<Run>(page.run);
  return std::uint64_t{run.used.load(std::memory_order_relaxed)} << 32 | ~(run.depth + page.offset);
}

void dump_run(const LocalHash* locals, RunPart& part, std::optional<BlockName> parent, TreeDump& dump) {
  std::sort(part.names.begin(), part.names.end(), [](const Named& a, const Named& b) { return a.offset < b.offset; });
  auto named = part.names.begin();
  for (std::uint32_t offset = 0; offset < part.length; ++offset) {
    std::optional<BlockName> name;
    for (; named != part.names.end() && named->offset == offset; ++named) {
      dump.add_held(parent, {named->name, locals[offset]}, named->tiers);
      name = named->name;
    }
    parent = part.dumped_as.emplace_back(name ? *name : dump.add_evicted(parent, locals[offset]));
  }
}

void dump_pages(std::span<const NamePage> pages, const Arena& arena, EventBatch& events) {
  std::map<const Run*, RunPart, ByDepth> parts;
  for (const NamePage& page : pages) {
    if (page.held == 0) continue;
    RunPart& part = parts[arena.at<Run>(page.run)];
    for (unsigned index = 0; index < NamePage::size; ++index) {
      if (page.tiers(index) == 0) continue;
      const auto offset = static_cast<std::uint32_t>(page.offset + index);
      part.names.push_back({offset, page.tiers(index), page.names[index]});
      part.length = std::max(part.length, offset + 1);
    }
  }
  for (auto entry = parts.end(); entry != parts.begin();) {
    const Run* const run = (--entry)->first;
    if (run->depth == 0) break;
    const Run* const parent = arena.at<Run>(run->parent);
    parts[parent].length = std::max(parts[parent].length, run->depth - parent->depth);
  }

  TreeDump dump(events);
  for (auto& [run, part] : parts) {
    std::optional<BlockName> parent;
    if (run->depth > 0) {
      const Run* const above = arena.at<Run>(run->parent);
      parent = parts.at(above).dumped_as[run->depth - above->depth - 1];
    }
    dump_run(run->locals(arena), part, parent, dump);
  }
  dump.finish();
}

}  // namespace

std::function<void(EventBatch&)> SourceBlocks::begin_dump() const {
  EventBatch unresolved;
  dump_unresolved(unresolved);
  return [pages = names_.copy_pages(), unresolved = std::move(unresolved), &arena = tree_.arena()](EventBatch& events) {
    dump_pages(pages, arena, events);
    unresolved.play(events);
  };
}

void SourceBlocks::dump(EventBatch& events) const { begin_dump()(events); }

void SourceBlocks::list_warmth(std::vector<Warmth>& warmths) const {
  names_.for_each_page([&](const NamePage& page, std::uint32_t) { warmths.push_back(warmth_of(page, tree_.arena())); });
}

void SourceBlocks::forget_cold(Warmth limit, double orphan_share) {
  std::array<std::vector<BlockName>, tier_count> cold;
  names_.for_each_page([&](const NamePage& page, std::uint32_t) {
    if (warmth_of(page, tree_.arena()) > limit) return;
    for (std::uint64_t held = page.held; held != 0; held &= held - 1) {
      const auto bit = static_cast<unsigned>(std::countr_zero(held));
      cold[bit / NamePage::size].push_back(page.names[bit % NamePage::size]);
    }
  });
  for (std::size_t tier = 0; tier < tier_count; ++tier) {
    forget(static_cast<Tier>(tier), cold[tier]);
    forgotten_blocks_ += cold[tier].size();
  }
  forget_orphans(orphan_share);
  names_.compact();
  latest_ = {};
}

}  // namespace kvatlas
