// Random events of a hybrid model's cache groups go through ResumePoints into an index. Each score must equal the hit
// that the rule gives when it is applied directly to the groups' blocks.
#include "events/engine/resume_points.hpp"

#include <kvatlas/events/resume_point.hpp>

#include <map>
#include <random>

#include "base/decode_error.hpp"
#include "events/event_batch.hpp"
#include "tests/indexer/chains.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas::test {
namespace {

constexpr std::uint32_t block_size = 4;
constexpr std::uint32_t depth = 7;
constexpr SourceId hybrid{1};
constexpr SourceId plain{2};

/// A prompt is a number with a bit for each block. A block's name is the bits up to it, behind a leading 1.
BlockName name_at(std::uint32_t prompt, std::uint32_t blocks) {
  return BlockName{(prompt | 1U << depth) >> (depth - blocks)};
}
LocalHash local_at(std::uint32_t prompt, std::uint32_t blocks) { return LocalHash{prompt >> (depth - blocks) & 1}; }

class HybridCache {
 public:
  /// Group 0 is of full attention, and the others follow.
  explicit HybridCache(std::vector<CacheGroup> others) : others_(std::move(others)) {
    for (std::uint32_t group = 1; group <= others_.size(); ++group) points.follow(group, others_[group - 1]);
    points.count_copies(true);
    points.group_stored(Tier::host, 1, {});
    sources_[0]->set_needs_resume_points(points.needed());
  }

  void change(std::mt19937& random) {
    const std::uint32_t prompt = random() % (1U << depth) & 0b1010010;
    const auto tier = static_cast<Tier>(random() % tier_count);
    const bool storing = random() % 3 == 0;
    const bool all_groups = storing && random() % 2 == 0;
    const std::uint32_t chosen = random() % (others_.size() + 1);
    const std::uint32_t last = 1 + random() % depth;
    const std::uint32_t first = storing ? 1 + random() % last : last;
    for (std::uint32_t group = 0; group <= others_.size(); ++group) {
      if (!all_groups && group != chosen) continue;
      if (group == 0 && storing) {
        store_chain(tier, prompt, last);
        continue;
      }
      for (std::uint32_t blocks = first; blocks <= last; ++blocks) {
        if (group > 0 && blocks * block_size % others_[group - 1].block_size != 0) continue;
        storing ? store_other(tier, group, name_at(prompt, blocks)) : remove(tier, group, name_at(prompt, blocks));
      }
    }
  }

  void remove_everything() {
    for (auto [key, copies] : std::map(copies_)) {
      while (copies-- > 0) std::apply([&](auto... parts) { remove(parts...); }, key);
    }
  }

  void flush() {
    points.flush(block_size, events_);
    for (const auto& source : sources_) events_.play(*source);
    events_.reset();
  }

  Match expected(std::uint32_t prompt, SourceId id) const {
    std::array<std::uint32_t, tier_count> held{};
    std::array<std::uint32_t, tier_count> hit{};
    for (std::size_t tier = 0; tier < tier_count; ++tier) {
      if (tier > 0) std::tie(held[tier], hit[tier]) = std::pair(held[tier - 1], hit[tier - 1]);
      while (held[tier] < depth && serves(tier, 0, name_at(prompt, held[tier] + 1))) ++held[tier];
      for (std::uint32_t blocks = hit[tier] + 1; blocks <= held[tier]; ++blocks) {
        if (id == plain || can_resume(tier, prompt, blocks)) hit[tier] = blocks;
      }
    }
    return {id, hit[0], hit[1], hit[2]};
  }

  SourceCounts counts() const { return sources_[0]->counts(); }

  Index index;
  ResumePoints points;

 private:
  bool has(Tier tier, std::uint32_t group, BlockName name) const { return copies_.contains({tier, group, name}); }
  bool serves(std::size_t tier, std::uint32_t group, BlockName name) const {
    return has(static_cast<Tier>(tier), group, name) || (tier == 2 && has(Tier::host, group, name));
  }

  bool can_resume(std::size_t tier, std::uint32_t prompt, std::uint32_t blocks) const {
    const std::uint32_t end = blocks * block_size;
    for (std::uint32_t group = 1; group <= others_.size(); ++group) {
      const auto [size, window] = others_[group - 1];
      if (end % size != 0) return false;
      const std::uint32_t first_token = window == 0 ? end - 1 : end - std::min(end, window - 1);
      for (std::uint32_t token = first_token; token < end; ++token) {
        if (!serves(tier, group, name_at(prompt, (token / size + 1) * size / block_size))) return false;
      }
    }
    const BlockName last = name_at(prompt, blocks);
    bool in_this_tier = false;
    for (std::uint32_t group = 0; group <= others_.size(); ++group)
      in_this_tier |= has(static_cast<Tier>(tier), group, last);
    return (serves(tier, 0, last) && in_this_tier) || (tier == 2 && can_resume(1, prompt, blocks));
  }

  /// Only the device has several copies of a block. Returns whether there is anything to announce.
  bool add_copy(Tier tier, std::uint32_t group, BlockName name) {
    int& copies = copies_[{tier, group, name}];
    if (copies == (tier == Tier::device ? 2 : 1)) return false;
    ++copies;
    return true;
  }

  void store_chain(Tier tier, std::uint32_t prompt, std::uint32_t last) {
    for (std::uint32_t blocks = 1; blocks <= last; ++blocks) {
      const std::array block{StoredBlock{name_at(prompt, blocks), local_at(prompt, blocks)}};
      if (!add_copy(tier, 0, block[0].name)) continue;
      const auto parent = blocks > 1 ? std::optional(name_at(prompt, blocks - 1)) : std::nullopt;
      events_.stored(tier, parent, block);
      points.stored(tier, parent, block);
    }
  }

  void store_other(Tier tier, std::uint32_t group, BlockName name) {
    if (add_copy(tier, group, name)) points.group_stored(tier, group, {&name, 1});
  }

  void remove(Tier tier, std::uint32_t group, BlockName name) {
    const auto found = copies_.find({tier, group, name});
    if (found == copies_.end()) return;
    if (--found->second == 0) copies_.erase(found);
    if (group > 0) return points.group_removed(tier, group, {&name, 1});
    events_.removed(tier, {&name, 1});
    points.removed(tier, {&name, 1});
  }

  std::vector<CacheGroup> others_;
  std::map<std::tuple<Tier, std::uint32_t, BlockName>, int> copies_;
  EventBatch events_;
  /// The second gets the same events but is not told that it needs resume points, like a router of an older release.
  std::array<std::unique_ptr<Index::Source>, 2> sources_{index.add_source(hybrid, {.count_copies = true}),
                                                         index.add_source(plain, {.count_copies = true})};
};

TEST_CASE("a hybrid model's score is its last resume point, in every tier and across checkpoints") {
  const std::vector<std::vector<CacheGroup>> models{
      {{4, 12}}, {{4, 0}, {4, 0}}, {{4, 9}, {4, 10}, {4, 0}}, {{8, 16}}, {{8, 0}, {4, 1000}}};
  const std::size_t model = GENERATE(0, 1, 2, 3, 4);
  std::mt19937 random(model);
  std::array<std::size_t, tier_count> cut_hits{};
  for (int round = 0; round < 20; ++round) {
    HybridCache cache(models[model]);
    for (int step = 0; step < 60; ++step) {
      for (std::uint32_t changes = 1 + random() % 4; changes > 0; --changes) cache.change(random);
      cache.flush();
      if (step % 16 == 15) {
        const std::vector<std::uint64_t> words = std::exchange(cache.points, {}).save();
        cache.points.load(words);
        cache.points.count_copies(true);
      }
      const std::uint32_t prompt = random() % (1U << depth) & 0b1010010;
      std::vector<LocalHash> hashes;
      for (std::uint32_t blocks = 1; blocks <= depth; ++blocks) hashes.push_back(local_at(prompt, blocks));
      const Match cut = cache.expected(prompt, hybrid);
      const Match whole = cache.expected(prompt, plain);
      CAPTURE(model, round, step, cut.device, cut.host, cut.disk);
      REQUIRE(match_of(cache.index, hybrid, hashes) == cut);
      REQUIRE(match_of(cache.index, plain, hashes) == whole);
      cut_hits[0] += cut.device > 0 && cut.device < whole.device ? 1 : 0;
      cut_hits[1] += cut.host > cut.device && cut.host < whole.host ? 1 : 0;
      cut_hits[2] += cut.disk > cut.host && cut.disk < whole.disk ? 1 : 0;
    }
    cache.remove_everything();
    cache.flush();
    CHECK(cache.points.block_count() == 0);
    CHECK(cache.counts().digest == 0);
    CHECK(cache.counts().resume_points == 0);
    CHECK(cache.counts().unknown_names + cache.counts().orphaned_blocks == 0);
  }
  CHECK(std::ranges::min(cut_hits) > 0);
}

TEST_CASE("the saved state of resume points is refused if it is cut short") {
  HybridCache cache({{4, 12}});
  std::mt19937 random(1);
  while (cache.points.block_count() == 0) cache.change(random);
  cache.flush();
  const std::vector<std::uint64_t> words = cache.points.save();
  CHECK_THROWS_AS(ResumePoints().load(std::span(words).first(words.size() - 1)), DecodeError);
}

}  // namespace
}  // namespace kvatlas::test
