// Random requests against a model that scans everything at each step.
#include "tests/blockmgr/fixtures.hpp"
#include "tests/support/catch.hpp"

#include <algorithm>
#include <list>
#include <map>
#include <random>

using namespace kvatlas;
using namespace kvatlas::test;

namespace {

/// A block is its prefix, a letter a block.
struct Model {
  struct Entry {
    int users = 0;
    Priority priority = 0;
    int released = 0;
  };

  std::size_t free;
  std::map<std::string, Entry> blocks;
  int clock = 0;
  Names removals;

  std::size_t available() const {
    return free + std::ranges::count(blocks, 0, [](const auto& block) { return block.second.users; });
  }

  void use(const std::string& prefix, Priority priority) {
    Entry& entry = blocks.try_emplace(prefix, Entry{.priority = priority}).first->second;
    ++entry.users;
    entry.priority = std::max(entry.priority, priority);
  }

  void evict() {
    std::optional<std::tuple<Priority, int, std::string>> best;
    for (const auto& [prefix, entry] : blocks) {
      const auto next = blocks.upper_bound(prefix);
      if (entry.users > 0 || (next != blocks.end() && next->first.starts_with(prefix))) continue;
      const std::tuple key{entry.priority, entry.released, prefix};
      if (!best || key < *best) best = key;
    }
    blocks.erase(std::get<2>(best.value()));
    removals.push_back(name(std::get<2>(*best)));
    ++free;
  }
};

struct Request {
  std::string letters;
  Priority priority;
  Slot slot;
  std::size_t registered = 0;
  std::size_t allocated = 0;
};

std::string random_letters(std::mt19937& random, std::size_t longest) {
  std::string letters(1 + random() % longest, 'A');
  for (char& letter : letters) letter = "AAABBC"[random() % 6];
  return letters;
}

}  // namespace

TEST_CASE("hits and evictions equal those of a trivial model") {
  const unsigned seed = GENERATE(0, 1, 2, 3, 4, 5, 6, 7, 8, 9);
  CAPTURE(seed);
  std::mt19937 random(seed);
  const std::uint32_t capacity = 6 + seed * 7;
  Recorder events;
  BlockManager manager({.block_size = tokens_per_block, .device_blocks = capacity, .events = &events});
  Model model{capacity};
  std::list<Request> requests;

  for (int step = 0; step < 4000; ++step) {
    if (requests.empty() || (requests.size() < 6 && random() % 4 == 0)) {
      const std::string letters = random_letters(random, 9);
      const Priority priority = random() % 8 == 0 ? static_cast<Priority>(random() % 3) - 1 : 0;
      requests.push_back({letters, priority, manager.open(prompt(letters), {.priority = priority})});
    }
    const auto request = std::next(requests.begin(), static_cast<long>(random() % requests.size()));
    auto& [letters, priority, slot, registered, allocated] = *request;
    const unsigned action = random() % 8;
    if (action < 3 && allocated == 0) {
      while (registered < letters.size() && model.blocks.contains(letters.substr(0, registered + 1))) {
        model.use(letters.substr(0, ++registered), priority);
      }
      allocated = registered;
      REQUIRE(slot.match() == match_of(registered));
    } else if (action < 4) {
      const std::size_t wanted = std::min(letters.size(), allocated + 1 + random() % 6);
      const bool fits = wanted - allocated <= model.available();
      REQUIRE(slot.allocate(wanted * tokens_per_block) == fits);
      for (; fits && allocated < wanted; ++allocated, --model.free) {
        if (model.free == 0) model.evict();
      }
    } else if (action < 7) {
      slot.commit(allocated * tokens_per_block);
      while (registered < allocated) {
        const std::string prefix = letters.substr(0, ++registered);
        model.free += model.blocks.count(prefix);
        model.use(prefix, priority);
      }
    } else {
      ++model.clock;
      model.free += allocated - registered;
      for (; registered > 0; --registered) {
        Model::Entry& entry = model.blocks.at(letters.substr(0, registered));
        --entry.users;
        entry.released = model.clock;
      }
      allocated = 0;
      slot.preempt();
      if (random() % 4 != 0) requests.erase(request);
    }
    const TierStats stats = manager.stats(Tier::device);
    REQUIRE(std::array{stats.free, stats.cached, stats.available} ==
            std::array<std::uint64_t, 3>{model.free, model.blocks.size(), model.available()});
  }

  std::set<BlockName> expected;
  for (const auto& block : model.blocks) expected.insert(name(block.first));
  CHECK(model.removals.size() > 50);
  CHECK(events.state().removals == model.removals);
  CHECK(events.held(Tier::device) == expected);
  CHECK(events.state().faults == 0);
}

TEST_CASE("with lower tiers the events predict every hit") {
  const unsigned seed = GENERATE(0, 1, 2, 3, 4, 5, 6, 7);
  CAPTURE(seed);
  std::mt19937 random(seed);
  Recorder events;
  BlockManager manager({.block_size = tokens_per_block,
                        .device_blocks = 12,
                        .simulated_host_blocks = seed % 4 * 9,
                        .simulated_disk_blocks = 60,
                        .disk_filter = seed < 4,
                        .events = &events});
  for (int step = 0; step < 800; ++step) {
    if (random() % 300 == 0) manager.reset();
    const std::string letters = random_letters(random, 12);
    const auto held = events.state().held;
    std::array<std::size_t, tier_count> expected{};
    for (std::size_t blocks = 1; blocks <= letters.size(); ++blocks) {
      const BlockName block = name(letters.substr(0, blocks));
      const auto tier = std::ranges::find_if(held, [&](const auto& names) { return names.contains(block); });
      if (tier == held.end()) break;
      ++expected[tier - held.begin()];
    }
    REQUIRE(serve(manager, letters) == match_of(expected[0], expected[1], expected[2]));
  }
  for (const Tier tier : {Tier::device, Tier::host, Tier::disk}) {
    CHECK(manager.stats(tier).available == manager.stats(tier).capacity);
    CHECK(manager.stats(tier).cached == events.held(tier).size());
  }
  CHECK(manager.stats(Tier::disk).hits > 0);
  CHECK(events.state().faults == 0);
}
