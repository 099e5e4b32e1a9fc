#include <algorithm>
#include <atomic>
#include <numeric>
#include <thread>

#include "indexer/source_access.hpp"
#include "tests/indexer/chains.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas::test {
namespace {

constexpr SourceId one{1};
constexpr SourceId two{2};

struct TwoWorkers {
  Index index;
  std::unique_ptr<Index::Source> w1 = index.add_source(one);
  std::unique_ptr<Index::Source> w2 = index.add_source(two);

  std::uint32_t score(std::string_view letters, SourceId id = one) const {
    return match_of(index, id, prompt_of(letters)).device;
  }
};

TEST_CASE_METHOD(TwoWorkers, "removing an inner block cuts that worker's score alone") {
  store(*w1, "ABC");
  store(*w2, "ABC");
  remove(*w1, "B");
  CHECK(score("ABC") == 1);
  CHECK(score("ABC", two) == 3);
}

TEST_CASE_METHOD(TwoWorkers, "refilling a hole brings its descendants back") {
  store(*w1, "ABC");
  remove(*w1, "B");
  store(*w1, "B", 'A');
  CHECK(score("ABC") == 3);
}

TEST_CASE_METHOD(TwoWorkers, "a block waits for its parent, and is never a root") {
  store(*w1, "C", 'B');
  CHECK(score("C") == 0);
  CHECK(w1->counts().orphan_blocks == 1);
  store(*w1, "AB");
  CHECK(score("ABC") == 3);
  CHECK(w1->counts().orphan_blocks == 0);
}

TEST_CASE_METHOD(TwoWorkers, "a removal with an unknown name still removes the others") {
  store(*w1, "AB");
  remove(*w1, "XB");
  CHECK(score("AB") == 1);
  CHECK(w1->counts().unknown_names == 1);
}

TEST_CASE_METHOD(TwoWorkers, "a waiting block can be removed") {
  store(*w1, "C", 'B');
  remove(*w1, "C");
  store(*w1, "AB");
  CHECK(score("ABC") == 2);
}

TEST_CASE_METHOD(TwoWorkers, "no other chain matches through a branch whose trunk was removed head first") {
  store(*w1, "ABC");
  store(*w1, "XY", 'B');
  remove(*w1, "ABC");
  store(*w1, "DEF");
  store(*w1, "GH");
  CHECK(score("ABXY") == 0);
  CHECK(score("DEXY") == 2);
  CHECK(score("GHXY") == 2);
  store(*w1, "AB");
  CHECK(score("ABXY") == 4);
}

TEST_CASE_METHOD(TwoWorkers, "a block under itself is refused and counted") {
  store(*w1, "A");
  store(*w1, "A", 'A');
  store(*w1, "Z", 'Z');
  CHECK(w1->counts().refused_stores == 2);
  CHECK(w1->counts().orphan_blocks == 0);
  CHECK(score("AA") == 1);
}

TEST_CASE_METHOD(TwoWorkers, "the walk goes down the tiers and never back to the device") {
  store(*w1, "ABCDEF");
  w1->stored_by_name(Tier::host, names_of("BD"));
  w1->stored_by_name(Tier::disk, names_of("C"));
  remove(*w1, "BC");
  CHECK(match_of(index, one, prompt_of("ABCDEF")) == Match{one, 1, 2, 4});
  w1->cleared();
  CHECK(match_of(index, one, prompt_of("ABCDEF")) == Match{one});
}

TEST_CASE_METHOD(TwoWorkers, "a tier that keeps blocks in groups counts only whole groups") {
  w1->set_group_blocks({1, 4, 4});
  store(*w1, "ABCDEFGH", 0, Tier::host);
  store(*w1, "A");
  CHECK(match_of(index, one, prompt_of("ABCDEFG")) == Match{one, 1, 4, 4});
  CHECK(match_of(index, one, prompt_of("ABC")) == Match{one, 1, 1, 1});
  CHECK(match_of(index, one, prompt_of("ABCDEFGH")) == Match{one, 1, 8, 8});
}

TEST_CASE("copies are counted only where the source says so") {
  const bool counted = GENERATE(false, true);
  Index index;
  const auto source = index.add_source(one, {.count_copies = counted});
  store(*source, "A");
  store(*source, "A");
  remove(*source, "A");
  CHECK(match_of(index, one, prompt_of("A")).device == (counted ? 1 : 0));
}

TEST_CASE("past their limit the oldest orphans are given up") {
  Index index;
  const auto source = index.add_source(one, {.max_orphan_blocks = 2});
  for (const auto* child : {"X", "Y", "Z"}) store(*source, child, 'A');
  store(*source, "A");
  CHECK(source->counts().dropped_orphan_blocks == 1);
  CHECK(match_of(index, one, prompt_of("AX")).device == 1);
  CHECK(match_of(index, one, prompt_of("AZ")).device == 2);
}

TEST_CASE_METHOD(TwoWorkers, "lookups see the old state until a replacement is whole") {
  store(*w1, "AB");
  w1->replace([&](EventSink& sink) {
    store(sink, "XY");
    CHECK(score("AB") == 2);
    CHECK(score("XY") == 0);
  });
  CHECK(score("AB") == 0);
  CHECK(score("XY") == 2);
  CHECK(w1->counts().stored_blocks == 2);
}

TEST_CASE_METHOD(TwoWorkers, "a lookup by tokens equals one by hashes, wherever the match ends") {
  std::vector<Token> tokens(9000);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::vector<StoredBlock> blocks;
  for (const LocalHash local : local_hashes(tokens, 16)) blocks.push_back({BlockName{blocks.size()}, local});
  std::vector<Match> matches;
  for (std::uint32_t held = 1; held <= blocks.size(); ++held) {
    w1->stored(Tier::device, std::nullopt, std::span(blocks).first(held));
    index.match(tokens, 16, HashSeed::plain, matches);
    REQUIRE(matches == std::vector<Match>{{one, held, held, held}});
  }
}

TEST_CASE_METHOD(TwoWorkers, "memory stays flat through a million chains, and falls when the workers leave") {
  constexpr std::uint64_t kept = 5000;
  std::size_t steady_bytes = 0;
  for (std::uint64_t number = 0; number < 1'000'000; ++number) {
    w1->stored(Tier::device, std::nullopt, numbered_chain(number, 2));
    if (number >= kept) w1->removed(Tier::device, names_of(numbered_chain(number - kept, 2)));
    if (number == 2 * kept) steady_bytes = index.memory_bytes();
  }
  CHECK(index.memory_bytes() <= steady_bytes);
  w1.reset();
  w2.reset();
  CHECK(index.memory_bytes() < steady_bytes / 100);
}

TEST_CASE_METHOD(TwoWorkers, "memory falls as a worker's blocks go") {
  const auto chain = numbered_chain(1, 200'000);
  w1->stored(Tier::device, std::nullopt, chain);
  const std::size_t full_bytes = index.memory_bytes();
  w1->removed(Tier::device, names_of(std::span(chain).subspan(2000)));
  CHECK(index.memory_bytes() < full_bytes / 20);
  CHECK(match_of(index, one, prompt_of(chain)).device == 2000);
}

TEST_CASE_METHOD(TwoWorkers, "a chain of a hundred thousand branches is matched and freed without recursion") {
  const auto chain = numbered_chain(1, 100'000);
  const auto dead_ends = numbered_chain(2, chain.size());
  for (std::size_t at = 0; at < chain.size(); ++at) {
    const std::array turn{chain[at], dead_ends[at]};
    w1->stored(Tier::device, at == 0 ? std::nullopt : std::optional(chain[at - 1].name), turn);
  }
  CHECK(match_of(index, one, prompt_of(chain)).device == chain.size());
  w1->removed(Tier::device, names_of(chain));
  w1->removed(Tier::device, names_of(dead_ends));
  CHECK(index.memory_bytes() < 50'000);
}

TEST_CASE_METHOD(TwoWorkers, "a chain that is longer than a run is matched, cut and refilled") {
  const auto chain = numbered_chain(1, 200'000);
  const auto prompt = prompt_of(chain);
  const auto score = [&](std::uint32_t id) { return match_of(index, SourceId{id}, prompt).device; };
  w1->stored(Tier::device, std::nullopt, std::span(chain).first(65'000));
  w1->stored(Tier::device, chain[64'999].name, std::span(chain).subspan(65'000));
  w2->stored(Tier::device, std::nullopt, chain);
  CHECK(w1->counts().digest == w2->counts().digest);
  const std::size_t hole = GENERATE(2047, 2048, 131'072);
  w1->removed(Tier::device, {&chain[hole].name, 1});
  CHECK(score(1) == hole);
  CHECK(score(2) == chain.size());
  w1->stored(Tier::device, chain[hole - 1].name, {&chain[hole], 1});
  CHECK(score(1) == chain.size());
}

TEST_CASE("thousands of workers share a prefix, each with its own score") {
  Index index;
  const auto chain = numbered_chain(1, 8);
  std::vector<std::unique_ptr<Index::Source>> sources;
  std::vector<Match> expected;
  for (std::uint32_t id = 0; id < 5000; ++id) {
    const std::uint32_t held = 1 + id % 8;
    sources.push_back(index.add_source(SourceId{id}));
    sources.back()->stored(Tier::device, std::nullopt, std::span(chain).first(held));
    expected.push_back({SourceId{id}, held, held, held});
  }
  std::vector<Match> matches;
  index.match(prompt_of(chain), matches);
  std::ranges::sort(matches, {}, &Match::source);
  CHECK(matches == expected);
}

TEST_CASE_METHOD(TwoWorkers, "forgetting takes the blocks that were least recently stored or matched") {
  constexpr std::uint32_t length = 5000;
  for (std::uint64_t number = 1; number <= 10; ++number) {
    w1->stored(Tier::device, std::nullopt, numbered_chain(number, length));
  }
  const auto held = [&](std::uint64_t number) {
    return match_of(index, one, prompt_of(numbered_chain(number, length))).device;
  };
  REQUIRE(held(1) == length);
  index.forget_coldest(0.35);
  CHECK(held(1) == length);
  CHECK(held(2) == 0);
  CHECK(held(4) == 0);
  CHECK(held(5) / 1000 == 2);
  CHECK(held(6) == length);
}

TEST_CASE_METHOD(TwoWorkers, "a lookup never joins the blocks of a removed tail to the holder of its successor") {
  const auto trunk = numbered_chain(1, 40);
  const auto first_tail = numbered_chain(2, 400);
  const auto second_tail = numbered_chain(3, 400);
  auto prompt = prompt_of(trunk);
  std::ranges::copy(prompt_of(first_tail), std::back_inserter(prompt));
  w1->stored(Tier::device, std::nullopt, trunk);
  w2->stored(Tier::device, std::nullopt, trunk);
  std::atomic<bool> writing{true};
  const std::jthread writer([&] {
    for (int round = 0; round < 3000; ++round) {
      for (const auto& [source, tail] : {std::pair(w1.get(), &first_tail), std::pair(w2.get(), &second_tail)}) {
        source->stored(Tier::device, trunk.back().name, *tail);
        source->removed(Tier::device, names_of(*tail));
      }
    }
    writing = false;
  });
  std::size_t wrong = 0;
  do {
    wrong += match_of(index, two, prompt).device != trunk.size();
  } while (writing);
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(TwoWorkers, "a dump that has begun shows that moment, whatever is written before it ends") {
  const auto trunk = numbered_chain(1, 3000);
  w1->stored(Tier::device, std::nullopt, trunk);
  for (std::uint64_t number = 2; number < 500; ++number) {
    w1->stored(Tier::host, trunk[number].name, numbered_chain(number, 20));
  }
  const SourceCounts before = w1->counts();
  const Dump dump = begin_dump(*w1);
  w1->removed(Tier::device, names_of(std::span(trunk).subspan(1000)));
  w1.reset();
  for (std::uint64_t number = 1000; number < 3000; ++number) {
    w2->stored(Tier::device, std::nullopt, numbered_chain(number, 20));
  }
  const auto copy = index.add_source(one);
  dump(*copy);
  CHECK(copy->counts().digest == before.digest);
  CHECK(match_of(index, one, prompt_of(trunk)).device == trunk.size());
}

TEST_CASE_METHOD(TwoWorkers, "hundreds of thousands of prompts can part at one place") {
  constexpr std::uint64_t prompts = 300'000;
  for (std::uint64_t number = 0; number < prompts; ++number) {
    w1->stored(Tier::device, std::nullopt, numbered_chain(number, 1));
  }
  for (std::uint64_t number = 0; number < prompts; number += 2) {
    w1->removed(Tier::device, names_of(numbered_chain(number, 1)));
  }
  std::size_t wrong = 0;
  for (std::uint64_t number = 0; number < prompts; ++number) {
    wrong += match_of(index, one, prompt_of(numbered_chain(number, 1))).device != number % 2;
  }
  CHECK(wrong == 0);
}

TEST_CASE_METHOD(TwoWorkers, "lookups beside writers always see what is not being changed") {
  const auto chain = numbered_chain(1, 300);
  const auto prompt = prompt_of(chain);
  w1->stored(Tier::device, std::nullopt, std::span(chain).first(100));
  std::atomic<int> writers{2};
  const auto churn = [&](Index::Source& source, std::size_t from) {
    for (std::size_t round = 0; round < 3000; ++round) {
      const auto tail = std::span(chain).subspan(from, 1 + round % (chain.size() - from));
      source.stored(Tier::device, from == 0 ? std::nullopt : std::optional(chain[from - 1].name), tail);
      source.stored(Tier::device, tail.front().name, numbered_chain(2 + round, 3));
      source.removed(Tier::device, names_of(tail));
      source.removed(Tier::device, names_of(numbered_chain(2 + round, 3)));
    }
    --writers;
  };
  const std::jthread first([&] { churn(*w1, 100); });
  const std::jthread second([&] { churn(*w2, 0); });
  std::size_t wrong = 0;
  do {
    wrong += match_of(index, one, prompt).device < 100;
  } while (writers > 0);
  CHECK(wrong == 0);
  CHECK(match_of(index, one, prompt).device == 100);
}

}  // namespace
}  // namespace kvatlas::test
