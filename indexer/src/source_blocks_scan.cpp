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

SourceBlocks::Warmth warmth_of(const NamePage& page) {
  return std::uint64_t{page.run->used.load(std::memory_order_relaxed)} << 32 |
         ~static_cast<std::uint32_t>(page.run->depth + page.offset);
}

void dump_run(const Run& run, RunPart& part, std::optional<BlockName> parent, TreeDump& dump) {
  std::sort(part.names.begin(), part.names.end(), [](const Named& a, const Named& b) { return a.offset < b.offset; });
  auto named = part.names.begin();
  for (std::uint32_t offset = 0; offset < part.length; ++offset) {
    std::optional<BlockName> name;
    for (; named != part.names.end() && named->offset == offset; ++named) {
      dump.add_held(parent, {named->name, run.locals[offset]}, named->tiers);
      name = named->name;
    }
    parent = part.dumped_as.emplace_back(name ? *name : dump.add_evicted(parent, run.locals[offset]));
  }
}

}  // namespace

void SourceBlocks::dump(EventBatch& events) const {
  std::map<const Run*, RunPart, ByDepth> parts;
  names_.for_each_page([&](const NamePage& page, NameTable::Handle) {
    RunPart& part = parts[page.run];
    for (unsigned index = 0; index < NamePage::size; ++index) {
      if (page.tiers(index) == 0) continue;
      const auto offset = static_cast<std::uint32_t>(page.offset + index);
      part.names.push_back({offset, page.tiers(index), page.names[index]});
      part.length = std::max(part.length, offset + 1);
    }
  });
  for (auto entry = parts.end(); entry != parts.begin();) {
    const Run* const run = (--entry)->first;
    if (run->depth == 0) break;
    std::uint32_t& length = parts[run->parent].length;
    length = std::max(length, run->parent_offset);
  }

  TreeDump dump(events);
  for (auto& [run, part] : parts) {
    std::optional<BlockName> parent;
    if (run->depth > 0) parent = parts.at(run->parent).dumped_as[run->parent_offset - 1];
    dump_run(*run, part, parent, dump);
  }
  dump.finish();
  dump_unresolved(events);
}

void SourceBlocks::list_warmth(std::vector<Warmth>& warmths) const {
  names_.for_each_page([&](const NamePage& page, NameTable::Handle) { warmths.push_back(warmth_of(page)); });
}

void SourceBlocks::forget_cold(Warmth limit, double orphan_share) {
  std::array<std::vector<BlockName>, tier_count> cold;
  names_.for_each_page([&](const NamePage& page, NameTable::Handle) {
    if (warmth_of(page) > limit) return;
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
}

}  // namespace kvatlas
