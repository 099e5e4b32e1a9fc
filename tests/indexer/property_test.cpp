#include <algorithm>

#include "events/mirror.hpp"
#include "tests/indexer/cache_model.hpp"
#include "tests/indexer/chains.hpp"
#include "tests/indexer/random_events.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas::test {
namespace {

bool agrees(const Index& index, SourceId id, const Index::Source& source, const CacheModel& model,
            const RandomEvents& random) {
  return source.counts().blocks == model.held_blocks() && source.counts().digest == model.digest() &&
         std::ranges::all_of(random.prompts(), [&](const auto& prompt) {
           return match_of(index, id, prompt) == model.match(id, prompt);
         });
}

TEST_CASE("the index agrees with the model on random events, also after being dumped and loaded") {
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    RandomEvents random(seed);
    Index index;
    std::vector<CacheModel> models;
    std::vector<std::unique_ptr<Index::Source>> sources;
    for (std::uint32_t id = 0; id < 3; ++id) {
      models.emplace_back(id == 0);
      sources.push_back(index.add_source(SourceId{id}, {.count_copies = id == 0}));
    }
    for (int step = 0; step < 200; ++step) {
      const auto id = static_cast<std::uint32_t>(random.below(sources.size()));
      EventBatch events;
      random.play_one(events);
      events.play(models[id]);
      events.play(*sources[id]);
      if (random.below(20) == 0) sources[id]->replace([&](EventSink& sink) { sources[id]->dump(sink); });
      if (!agrees(index, SourceId{id}, *sources[id], models[id], random)) FAIL("seed " << seed << ", step " << step);
    }
    sources.clear();
    REQUIRE(index.memory_bytes() < 4096);
  }
}

TEST_CASE("a mirror's changes and its snapshots both give the model's state") {
  for (std::uint64_t seed = 1000; seed < 1150; ++seed) {
    RandomEvents random(seed);
    const bool count_copies = seed % 2 == 0;
    CacheModel model(count_copies);
    Index index;
    const auto follower = index.add_source(SourceId{0});
    auto mirror = std::make_unique<Mirror>(*follower, count_copies);
    for (int step = 0; step < 150; ++step) {
      EventBatch events;
      random.play_one(events);
      events.play(model);
      events.play(*mirror);
      events.reset();
      if (const std::size_t choice = random.below(20); choice == 0) {
        mirror->snapshot(events);
        follower->replace([&](EventSink& sink) { events.play(sink); });
      } else if (choice == 1) {
        mirror->dump(events);
        follower->cleared();
        mirror = std::make_unique<Mirror>(*follower, count_copies);
        events.play(*mirror);
      }
      if (mirror->digest() != model.digest() || !agrees(index, SourceId{0}, *follower, model, random)) {
        FAIL("seed " << seed << ", step " << step);
      }
    }
    REQUIRE(follower->counts().orphaned_blocks + follower->counts().unknown_names == 0);
  }
}

}  // namespace
}  // namespace kvatlas::test
