#include <random>
#include <regex>
#include <set>
#include <thread>

#include "routing/select/traffic_trace.hpp"
#include "tests/router/select/mock_fleet.hpp"
#include "tests/support/files.hpp"

namespace kvatlas::test {
namespace {

/// Never seen, evicted, passed over, tokens unavailable, out of sync.
using Misses = std::array<std::uint64_t, miss_cause_count>;

std::optional<Decision> reserve(MockFleet& fleet, std::string_view id, const Tokens& tokens) {
  const Prompt prompt = fleet.prompt(tokens);
  return fleet.selector.reserve(id, prompt, fleet.candidates(prompt), fleet.now);
}

Misses misses_of(MockFleet& fleet, Routed routed, const Usage& usage = {}) {
  const Misses before = fleet.selector.statistics().total.missed_tokens;
  routed.reservation.finish(fleet.now, usage);
  Misses after = fleet.selector.statistics().total.missed_tokens;
  for (std::size_t cause = 0; cause < miss_cause_count; ++cause) after[cause] -= before[cause];
  return after;
}

TEST_CASE("selector: load counts from the decision, and prefill ends at the first token") {
  MockFleet fleet(1);
  fleet.store(0, blocks(1, 4));
  CHECK(fleet.select(blocks(1, 10)).effective_prefill_tokens == 96);
  CHECK(fleet.load(0) == Load{});
  Routed routed = fleet.route(blocks(1, 10));
  CHECK(fleet.load(0) == Load{1, 96, 10});
  routed.reservation.prefill_complete(fleet.now);
  routed.reservation.prefill_complete(fleet.now);
  CHECK(fleet.load(0) == Load{1, 0, 10});

  SECTION("finished") { routed.reservation.finish(fleet.now); }
  SECTION("cancelled") { routed.reservation.cancel(); }
  SECTION("replaced") { routed.reservation = {}; }
  SECTION("destroyed") { const Reservation taken = std::move(routed.reservation); }
  CHECK(fleet.load(0) == Load{});
  CHECK(fleet.selector.statistics().reservations == 0);
}

TEST_CASE("selector: the last token's block is always computed") {
  MockFleet fleet(1);
  fleet.store(0, blocks(1, 4));
  CHECK(fleet.select(blocks(1, 4)).cached_tokens == 48);
  CHECK(fleet.select(blocks(1, 4) + Tokens{7}).cached_tokens == 64);
  CHECK(fleet.select({}).cached_tokens == 0);
}

TEST_CASE("selector: nothing is chosen if no candidate is eligible") {
  MockFleet fleet(2);
  CHECK_FALSE(fleet.selector.route({}, fleet.candidates({}, 9), fleet.now));
  CHECK_FALSE(fleet.selector.select({}, {}, fleet.now));
}

TEST_CASE("selector: reservations by id are unique and limited, and expire if abandoned") {
  MockFleet fleet(1, {.reservation_ttl = 10s, .max_reservations = 2});
  reserve(fleet, "a", blocks(1, 2));
  CHECK_THROWS_AS(reserve(fleet, "a", blocks(2, 2)), DuplicateReservation);
  reserve(fleet, "b", blocks(2, 3));
  CHECK_THROWS_AS(reserve(fleet, "c", blocks(3, 2)), TooManyReservations);
  CHECK(fleet.selector.prefill_complete("a", fleet.now + 5s));
  fleet.selector.tick(fleet.now + 9s);
  CHECK(fleet.load(0) == Load{2, 48, 5});
  fleet.selector.tick(fleet.now + 10s);
  CHECK(fleet.load(0) == Load{1, 0, 2});
  CHECK_FALSE(fleet.selector.free("b", fleet.now));
  CHECK(fleet.selector.free("a", fleet.now));
  CHECK_FALSE(fleet.selector.prefill_complete("a", fleet.now));
  CHECK(fleet.selector.statistics().expired_reservations == 1);
}

TEST_CASE("selector: another replica's load counts until its report is replaced or old") {
  MockFleet fleet(2);
  const auto report = [&](std::string_view replica, std::size_t worker, Load load) {
    fleet.selector.set_replica_loads(replica, std::array{SourceLoad{fleet.sources[worker]->id(), load}}, fleet.now);
  };
  report("x", 1, {9, 900, 90});
  report("x", 0, {3, 300, 30});
  fleet.now += 2s;
  report("y", 0, {1, 100, 10});
  CHECK(fleet.start(blocks(1, 2)) == 1);
  CHECK(fleet.load(0) == Load{4, 400, 40});
  REQUIRE(fleet.selector.own_loads().size() == 1);
  CHECK(fleet.selector.own_loads()[0].load == Load{1, 32, 2});
  fleet.selector.tick(fleet.now + 1s);
  CHECK(fleet.load(0) == Load{1, 100, 10});
}

TEST_CASE("selector: a source that leaves is forgotten, and its requests still end") {
  MockFleet fleet(2);
  fleet.start(blocks(1, 4), 0);
  fleet.selector.keep_only(std::array{fleet.sources[1]->id()});
  CHECK(fleet.load(0) == Load{});
  fleet.running.clear();
  const SelectorStatistics statistics = fleet.selector.statistics();
  CHECK(statistics.sources.size() == 1);
  CHECK(statistics.models.at("m").requests == 1);
}

TEST_CASE("history: a prompt counts as cached briefly where events will tell, and for long where they will not") {
  MockFleet fleet(1);
  const bool exact = GENERATE(true, false);
  if (!exact) fleet.set_state(0, SyncState::partial);
  fleet.route(blocks(1, 4)).reservation.finish(fleet.now);
  CHECK(fleet.select(blocks(1, 6)).provisional_tokens == 64);
  fleet.store(0, blocks(1, 4));
  fleet.remove(0, blocks(1, 4));
  fleet.now += 1min;
  CHECK(fleet.select(blocks(1, 6)).cached_tokens == (exact ? 0 : 64));
  fleet.now += 10min;
  CHECK(fleet.select(blocks(1, 6)).cached_tokens == 0);
}

TEST_CASE("history: it stands in for events that fail to show a source's prompts, until they show them again") {
  MockFleet fleet(1);
  fleet.route(blocks(1, 4)).reservation.finish(fleet.now);
  fleet.store(0, blocks(2, 4));  // the engine's tokens are not the router's
  fleet.now += 1min;
  CHECK(fleet.select(blocks(1, 6)).cached_tokens == 64);

  fleet.serve(blocks(3, 4));
  fleet.now += 1min;
  CHECK(fleet.select(blocks(3, 6)).provisional_tokens == 0);
  fleet.remove(0, blocks(3, 4));
  CHECK(fleet.select(blocks(3, 6)).cached_tokens == 0);
}

TEST_CASE("history: a partial source's evictions count once its events have been showing its prompts") {
  MockFleet fleet(1);
  fleet.set_state(0, SyncState::partial);
  for (std::size_t turn = 1; turn <= 6; ++turn) {
    fleet.serve(blocks(1, turn));
    fleet.now += 1min;
  }
  SECTION("an eviction") {
    fleet.remove(0, blocks(1, 6));
    CHECK(fleet.select(blocks(1, 8)).cached_tokens == 0);
  }
  SECTION("but not a gap in its events, which empties only the index") {
    fleet.sources[0]->clear();
    CHECK(fleet.select(blocks(1, 8)).cached_tokens == 96);
  }
}

TEST_CASE("history: a prompt is given up once newer ones have filled the cache") {
  MockFleet fleet(1, {}, 20);
  fleet.set_state(0, SyncState::partial);
  fleet.route(blocks(1, 8));
  fleet.route(blocks(2, 12));
  CHECK(fleet.select(blocks(1, 9)).cached_tokens == 128);
  fleet.route(blocks(3, 1));
  CHECK(fleet.select(blocks(1, 9)).cached_tokens == 0);
}

TEST_CASE("history: it is dropped when the source's cache is cleared") {
  MockFleet fleet(1);
  for (int round = 0; round < 2; ++round) {
    fleet.serve(blocks(1, 4));
    fleet.sources[0]->clear();
    fleet.now += 1ms;
    CHECK(misses_of(fleet, fleet.route(blocks(1, 6))) == Misses{round ? 16U : 32U, round ? 80U : 64U, 0, 0, 0});
    CHECK(fleet.select(blocks(1, 7)).provisional_tokens == 96);
  }
}

TEST_CASE("history: a cancelled request leaves no trace") {
  MockFleet fleet(1);
  fleet.route(blocks(1, 4)).reservation.cancel();
  CHECK(fleet.selector.statistics().total.requests == 0);
  CHECK(misses_of(fleet, fleet.route(blocks(1, 6))) == Misses{96, 0, 0, 0, 0});
}

TEST_CASE("history: text finds the worker of its prefix, but not under another salt") {
  MockFleet fleet(8);
  const std::string text(1000, 'a');
  const std::size_t first = fleet.route(text_prompt(text, HashSeed::plain)).decision.candidate;
  fleet.now += 1min;
  const Decision next = fleet.route(text_prompt(text + " and more", HashSeed::plain)).decision;
  CHECK(next.candidate == first);
  CHECK(next.cached_tokens == 240);
  CHECK(fleet.route(text_prompt(text, hash_seed("", "salt"))).decision.best_cached_tokens == 0);
}

TEST_CASE("history: it agrees with a list of requests, and stays within its memory") {
  constexpr std::size_t limit = 200'000;
  MockFleet fleet(3, {.provisional_ttl = 0s, .history_ttl = 0s, .max_history_bytes = limit});
  std::mt19937 random(GENERATE(1, 2));
  struct Running {
    Tokens tokens;
    Routed routed;
  };
  std::vector<Running> running;
  for (int step = 0; step < 1500; ++step) {
    Tokens tokens;
    for (std::size_t count = random() % 12; count > 0; --count) tokens = tokens + blocks(random() % 2, 1);
    const std::size_t worker = random() % 3;
    std::size_t shared = 0;
    std::set<Tokens> prefixes;
    const auto add_prefixes = [&](const Tokens& of) {
      for (auto end = of.begin(); end != of.end();) prefixes.emplace(of.begin(), end += 16);
    };
    for (const Running& other : running) {
      if (other.routed.decision.candidate != worker) continue;
      shared = std::max<std::size_t>(shared, std::ranges::mismatch(tokens, other.tokens).in1 - tokens.begin());
      add_prefixes(other.tokens);
    }
    add_prefixes(tokens);

    running.push_back({tokens, fleet.route(tokens + Tokens{0}, worker)});
    REQUIRE(running.back().routed.decision.cached_tokens == shared);
    REQUIRE(fleet.load(worker).decode_blocks == prefixes.size());
    REQUIRE(fleet.selector.statistics().history_bytes <= limit);
    if (running.size() > 10) running.erase(running.begin() + static_cast<std::ptrdiff_t>(random() % running.size()));
  }
  CHECK(fleet.selector.statistics().history_bytes > limit * 9 / 10);
}

TEST_CASE("misses: each missed token gets its cause") {
  MockFleet fleet(2);
  fleet.serve(blocks(1, 6), 0);
  fleet.now += 1min;
  SECTION("passed over") { CHECK(misses_of(fleet, fleet.route(blocks(1, 10), 1)) == Misses{64, 0, 96, 0, 0}); }
  SECTION("evicted, and partly held elsewhere") {
    fleet.remove(0, blocks(1, 6));
    fleet.store(1, blocks(1, 2));
    CHECK(misses_of(fleet, fleet.route(blocks(1, 10), 0)) == Misses{64, 64, 32, 0, 0});
  }
  SECTION("evicted while it waited") {
    CHECK(misses_of(fleet, fleet.route(blocks(1, 10), 0), {.cached_tokens = 16}) == Misses{64, 80, 0, 0, 0});
  }
  SECTION("no tokens") {
    const Usage usage{.prompt_tokens = 100, .cached_tokens = 16};
    CHECK(misses_of(fleet, fleet.route(text_prompt("hello", HashSeed::plain)), usage) == Misses{0, 0, 0, 84, 0});
  }
  SECTION("its holder has gone silent") {
    fleet.set_state(0, SyncState::exact, true);
    CHECK(misses_of(fleet, fleet.route(blocks(1, 10), 1)) == Misses{64, 0, 0, 0, 96});
  }
  SECTION("its events never came, and the history has given it up") {
    fleet.route(blocks(2, 4), 0);
    fleet.now += 11min;
    CHECK(misses_of(fleet, fleet.route(blocks(2, 10), 1)) == Misses{96, 0, 0, 0, 64});
  }
}

TEST_CASE("selector: predictions are compared with the engine's figure") {
  MockFleet fleet(1);
  fleet.store(0, blocks(1, 4));
  for (const std::uint32_t reported : {64, 64, 16, 80}) {
    fleet.route(blocks(1, 4) + Tokens(20, reported)).reservation.finish(fleet.now, {.cached_tokens = reported});
    fleet.now += 1min;
  }
  const Traffic total = fleet.selector.statistics().total;
  CHECK(total.accuracy() == 0.5);
  CHECK(total.overpredicted_tokens == 48);
  CHECK(total.underpredicted_tokens == 16);
  CHECK(total.hit_rate() == 224.0 / 336);
  CHECK(fleet.selector.recent_decisions().front().reported_cached_tokens == 80U);
}

TEST_CASE("selector: many threads leak no load") {
  MockFleet fleet(4, {.max_history_bytes = 50'000});
  std::vector<std::jthread> threads;
  for (std::uint32_t thread = 0; thread < 4; ++thread) {
    threads.emplace_back([&fleet, thread] {
      for (std::uint32_t request = 0; request < 500; ++request) {
        Routed routed = fleet.route(blocks(request % 7, 3) + blocks(request + thread, 2));
        if (request % 2) routed.reservation.prefill_complete({});
        if (request % 3) routed.reservation.finish({});
      }
    });
  }
  threads.clear();
  for (std::size_t worker = 0; worker < 4; ++worker) CHECK(fleet.load(worker) == Load{});
  CHECK(fleet.selector.statistics().total.requests == 2000);
}

/// With its timestamps set to 0.
std::string traced(std::string_view key) {
  const TempDir folder;
  {
    MockFleet fleet(2, {.trace = std::make_shared<TrafficTrace>(folder / "trace", key)});
    fleet.route(blocks(1, 64)).reservation.finish(fleet.now + std::chrono::seconds(1), {.output_tokens = 7});
    fleet.route(blocks(1, 40)).reservation.finish(fleet.now);
    fleet.route(blocks(2, 1)).reservation.cancel();
  }
  return std::regex_replace(read_file(folder / "trace"), std::regex(R"("timestamp": \d{13})"), R"("timestamp": 0)");
}

TEST_CASE("traffic trace: equal prefixes have equal ids, which depend on the key") {
  const std::string text = traced("secret");
  CHECK(text == read_file(source_path("tests/golden/traces/recorded-v1.jsonl")));
  // Mooncake's fields are as they were before lines had details, so old and new traces of one key still match.
  CHECK(std::regex_replace(text, std::regex(R"(, "kvatlas": \{[^}]*\})"), "") ==
        read_file(source_path("tests/golden/traces/recorded-without-details.jsonl")));
  CHECK(traced("other") != text);
  CHECK(traced("") != traced(""));
  CHECK_THROWS_WITH(TrafficTrace("/no/such/folder/trace"), contains("No such file"));
}

}  // namespace
}  // namespace kvatlas::test
