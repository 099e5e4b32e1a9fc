#include <algorithm>
#include <cmath>
#include <set>

#include "tests/router/select/mock_fleet.hpp"

namespace kvatlas::test {
namespace {

using Counts = std::vector<std::uint64_t>;

std::vector<double> costs_of(const Decision& decision) {
  std::vector<double> costs;
  for (const CandidateCost& candidate : decision.costs) costs.push_back(candidate.cost);
  return costs;
}

TEST_CASE("policy: names are read back, and an unknown one lists them") {
  for (const std::string& name : policy_names()) CHECK(to_string(parse_policy(name)) == name);
  CHECK_THROWS_WITH(parse_policy("best"), contains("default, round-robin, least-loaded, dynamo, lmetric"));
}

TEST_CASE("policy: round robin takes turns and skips a worker that is not eligible") {
  MockFleet fleet(3, {.policy = PolicyKind::round_robin});
  const Tokens tokens = blocks(1, 4);
  for (const std::size_t expected : {0, 1, 2, 0}) CHECK(fleet.serve(tokens) == expected);
  const Prompt prompt = fleet.prompt(tokens);
  std::vector<Candidate> candidates = fleet.candidates(prompt);
  candidates[1].eligible = false;
  for (const std::size_t expected : {2, 0, 2}) {
    CHECK(fleet.selector.select(prompt, candidates, fleet.now)->candidate == expected);
  }
}

TEST_CASE("policy: least-loaded counts requests and ignores caches") {
  MockFleet fleet(2, {.policy = PolicyKind::least_loaded});
  fleet.store(0, blocks(1, 100));
  fleet.start(blocks(2, 1), 0);
  fleet.start(blocks(3, 1), 0);
  fleet.start(blocks(4, 500), 1);
  CHECK(fleet.select(blocks(1, 100)).candidate == 1);
}

TEST_CASE("policy: dynamo gives the costs of its documented example") {
  // Ten blocks, overlaps of 2, 5 and 8, and potential decode blocks that differ as 10, 5 and 9 do.
  MockFleet fleet(3, {.policy = PolicyKind::dynamo});
  const std::array<std::size_t, 3> overlaps = {2, 5, 8};
  const std::array<std::size_t, 3> decoding = {10, 5, 9};
  for (std::uint32_t worker = 0; worker < 3; ++worker) {
    fleet.store(worker, blocks(1, overlaps[worker]));
    fleet.start(blocks(2 + worker, decoding[worker]), worker);
    fleet.running.back().reservation.prefill_complete(fleet.now);
  }
  const Decision decision = fleet.select(blocks(1, 10));
  CHECK(costs_of(decision) == std::vector<double>{18 + 10, 10 + 10, 11 + 10});
  CHECK(decision.candidate == 1);
}

TEST_CASE("policy: dynamo weighs tiers and counts shared active blocks once") {
  MockFleet fleet(3, {.policy = PolicyKind::dynamo});
  fleet.store(0, blocks(1, 8), Tier::host);
  fleet.store(1, blocks(1, 8), Tier::disk);
  fleet.start(blocks(1, 4) + blocks(2, 2), 2);
  CHECK(costs_of(fleet.select(blocks(1, 8))) == std::vector<double>{8 - 6 + 8, 8 - 2 + 8, (6 + 8 - 4) + (6 + 4)});
}

TEST_CASE("policy: lmetric multiplies prefill tokens by requests") {
  MockFleet fleet(2, {.policy = PolicyKind::lmetric});
  fleet.store(0, blocks(1, 6));
  fleet.start(blocks(2, 3), 0);
  CHECK(costs_of(fleet.select(blocks(1, 10))) == std::vector<double>{(48 + 64) * 2, 160});
}

TEST_CASE("default policy: an explanation has every eligible candidate, and its terms add up") {
  MockFleet fleet(4);
  fleet.store(2, blocks(1, 8));
  fleet.start(blocks(2, 3), 1);
  const Decision decision = fleet.select(blocks(1, 10));
  CHECK(decision.candidate == 2);
  CHECK(decision.reason == "longest_prefix");
  REQUIRE(decision.costs.size() == 4);
  for (const CandidateCost& candidate : decision.costs) {
    double sum = 0;
    for (const CostTerm& term : candidate.terms) sum += term.value;
    CHECK(std::abs(sum - candidate.cost) < 1e-6);
    CHECK(candidate.cost >= decision.costs[2].cost);
  }
}

TEST_CASE("default policy: a device hit beats a host hit, which beats a disk hit, which beats none") {
  MockFleet fleet(4);
  for (std::size_t worker = 0; worker < 3; ++worker) fleet.store(worker, blocks(1, 64), static_cast<Tier>(worker));
  const std::vector<double> costs = costs_of(fleet.select(blocks(1, 64) + blocks(2, 2)));
  CHECK(std::ranges::adjacent_find(costs, std::greater_equal()) == costs.end());
}

TEST_CASE("default policy: a lower tier is priced by the rates that its worker announces") {
  const Tier tier = GENERATE(Tier::host, Tier::disk);
  const auto rates_of = [&](float prefill, float load) {
    return tier == Tier::host ? Rates{prefill, load, 0} : Rates{prefill, 0, load};
  };
  const std::array rates{Rates{},          rates_of(8000, 400000), rates_of(8000, 10000), rates_of(8000, 100),
                         rates_of(0, 100), rates_of(8000, 0)};
  MockFleet fleet(rates.size() + 1);
  for (std::size_t worker = 0; worker < rates.size(); ++worker) {
    fleet.sources[worker]->set_info({.block_size = 16, .rates = rates[worker]});
    fleet.store(worker, blocks(1, 64), tier);
  }
  const Decision decision = fleet.select(blocks(1, 64) + blocks(2, 2));
  const auto term = [&](std::size_t worker, std::string_view name) {
    return std::ranges::find(decision.costs.at(worker).terms, name, &CostTerm::name)->value;
  };
  const double usual = tier == Tier::host ? 0.1 : 0.4;
  const std::array shares{usual, 0.02, 0.8, 1.0, usual, usual};
  for (std::size_t worker = 0; worker < rates.size(); ++worker) {
    CHECK(std::abs(term(worker, "lower_tiers") / term(rates.size(), "recompute") - shares[worker]) < 1e-9);
  }
  CHECK(decision.candidate == 1);
}

TEST_CASE("default policy: before its events come, a hybrid model is expected to hit only where a prompt ended") {
  MockFleet fleet(1);
  fleet.sources[0]->set_info({.block_size = 16, .needs_resume_points = {true}});
  fleet.start(blocks(1, 8) + Tokens{1});
  CHECK(fleet.select(blocks(1, 8) + blocks(2, 2)).cached_tokens == 8 * 16);
  CHECK(fleet.select(blocks(1, 6) + blocks(2, 2)).cached_tokens == 0);
  CHECK(fleet.select(blocks(1, 8)).cached_tokens == 0);
  fleet.start(blocks(1, 6) + blocks(3, 2));
  CHECK(fleet.select(blocks(1, 6) + blocks(2, 2)).cached_tokens == 0);
  CHECK(fleet.select(blocks(1, 8) + blocks(2, 2)).cached_tokens == 8 * 16);
}

TEST_CASE("default policy: all workers come to serve a system prompt under heavy load") {
  const auto system_blocks = GENERATE(as<std::size_t>(), 8, 128, 2048);
  const bool prefills_complete = GENERATE(false, true);
  MockFleet fleet(8);
  const Tokens system = blocks(1, system_blocks);
  fleet.store(3, system);
  for (std::uint32_t request = 0; request < 64; ++request) {
    fleet.start(system + blocks(2 + request, 2));
    if (prefills_complete) fleet.running.back().reservation.prefill_complete(fleet.now);
  }
  CHECK(std::ranges::min(fleet.active_requests()) >= 2);
  CHECK(std::ranges::max(fleet.active_requests()) <= 64 / 3);
}

TEST_CASE("default policy: requests that come one at a time and share only their first block use every cache") {
  const auto own_blocks = GENERATE(as<std::size_t>(), 1, 3, 60);
  MockFleet fleet(8);
  Counts requests(8);
  for (std::uint32_t request = 0; request < 80; ++request) {
    ++requests[fleet.serve(blocks(1, 1) + blocks(2 + request, own_blocks))];
  }
  CHECK(std::ranges::min(requests) >= 5);
}

TEST_CASE("default policy: questions on one document stay with it while the load is light") {
  MockFleet fleet(8);
  std::set<std::size_t> workers;
  for (std::uint32_t request = 0; request < 30; ++request)
    workers.insert(fleet.serve(blocks(1, 40) + blocks(2 + request, 4)));
  CHECK(workers.size() == 1);
}

TEST_CASE("default policy: distinct prompts that come at once are spread evenly") {
  MockFleet fleet(4);
  SECTION("over fresh workers") {}
  SECTION("over workers whose caches differ in age") {
    for (std::uint32_t request = 0; request < 6; ++request) fleet.serve(blocks(100 + request, 500), request % 2);
  }
  for (std::uint32_t request = 0; request < 32; ++request) fleet.start(blocks(1 + request, 256));
  CHECK(fleet.active_requests() == Counts{8, 8, 8, 8});
}

TEST_CASE("default policy: requests with one new prefix find each other before its event") {
  const auto shared_blocks = GENERATE(as<std::size_t>(), 16, 256);
  MockFleet fleet(4);
  std::set<std::size_t> workers;
  for (std::uint32_t request = 0; request < 16; ++request) {
    workers.insert(fleet.start(blocks(1, shared_blocks) + blocks(2 + request, 1)));
  }
  CHECK(workers.size() == 1);
  CHECK(fleet.running.back().decision.provisional_tokens == shared_blocks * 16);
  CHECK(fleet.pool->match(blocks(1, shared_blocks), HashSeed::plain).empty());
}

TEST_CASE("default policy: each turn of conversations that share a system prompt returns to its own worker") {
  MockFleet fleet(4);
  std::vector<Tokens> conversations(2, blocks(1, 64));
  for (std::uint32_t turn = 0; turn < 40; ++turn) {
    const std::size_t own = turn % 2;
    conversations[own] = conversations[own] + blocks(2 + turn, 3);
    CHECK(fleet.serve(conversations[own], turn < 2 ? std::optional(own) : std::nullopt) == own);
  }
}

TEST_CASE("default policy: a short first turn draws a long second one, though other caches are empty") {
  MockFleet fleet(8);
  const std::size_t first = fleet.serve(blocks(1, 2));
  CHECK(fleet.serve(blocks(1, 200)) == first);
}

TEST_CASE("default policy: a conversation leaves a worker that is far behind") {
  MockFleet fleet(2);
  fleet.serve(blocks(1, 8), 0);
  fleet.start(blocks(2, 4000), 0);
  const Decision decision = fleet.select(blocks(1, 10));
  CHECK(decision.candidate == 1);
  CHECK(decision.reason == "lighter_load");
  CHECK(decision.best_cached_tokens == 128);
}

TEST_CASE("default policy: with no load, free space wins") {
  MockFleet fleet(3);
  fleet.store(0, blocks(1, 4000));
  fleet.store(2, blocks(2, 3000));
  const Decision decision = fleet.select(blocks(3, 10));
  CHECK(decision.candidate == 1);
  CHECK(decision.reason == "cache_space");
}

TEST_CASE("default policy: replicas that get a request at the same moment do not all pick one worker") {
  const bool used = GENERATE(false, true);
  std::set<std::size_t> workers;
  for (std::uint64_t replica = 0; replica < 8; ++replica) {
    MockFleet fleet(8, {.seed = replica});
    for (std::uint32_t worker = 0; used && worker < 8; ++worker) fleet.store(worker, blocks(2 + worker, 100 + worker));
    workers.insert(fleet.start(blocks(1, 10)));
  }
  CHECK(workers.size() >= 3);
}

TEST_CASE("default policy: a worker that prefills slowly gets less, but keeps its conversations") {
  MockFleet fleet(2);
  for (std::uint32_t request = 0; request < 20; ++request) {
    Routed routed = fleet.route(blocks(100 + request, 100), request % 2);
    routed.reservation.prefill_complete(fleet.now += request % 2 ? 4s : 1s);
  }
  fleet.serve(blocks(99, 2), 1);
  CHECK(fleet.select(blocks(99, 100)).candidate == 1);
  for (std::uint32_t request = 0; request < 20; ++request) fleet.start(blocks(1 + request, 100));
  CHECK(fleet.load(0).requests >= 2 * fleet.load(1).requests);
}

TEST_CASE("default policy: a new, empty worker is warmed and not flooded") {
  MockFleet fleet(7);
  std::uint32_t name = 0;
  for (int request = 0; request < 70; ++request) fleet.serve(blocks(++name, 300));
  const bool others_were_emptied_lately = GENERATE(false, true);
  if (others_were_emptied_lately) {
    for (const auto& source : fleet.sources) source->clear();
    for (int request = 0; request < 21; ++request) fleet.serve(blocks(++name, 1000));
  }

  SECTION("under load") {
    for (int request = 0; request < 28; ++request) fleet.start(blocks(++name, 2000));
    fleet.add_worker();
    for (int request = 0; request < 100; ++request) {
      fleet.start(blocks(++name, 4));
      CHECK(fleet.load(7).requests * 8 <= 2 * fleet.running.size());
    }
    CHECK(fleet.load(7).requests >= 8);
  }
  SECTION("one request at a time") {
    fleet.add_worker();
    int received = 0;
    for (int request = 0; request < 160; ++request) {
      received += fleet.route(blocks(++name, 4)).decision.candidate == 7;
    }
    CHECK(received >= 20);
    CHECK(received <= 40);
  }
}

TEST_CASE("default policy: after every cache is reset at once, a conversation still returns to its busy worker") {
  MockFleet fleet(4);
  std::uint32_t name = 1;
  for (int request = 0; request < 40; ++request) fleet.serve(blocks(++name, 100));
  for (const auto& source : fleet.sources) {
    source->clear();
    fleet.select(blocks(++name, 1));
    fleet.now += 100ms;
  }
  fleet.serve(blocks(1, 1000), 3);
  fleet.start(blocks(++name, 4), 3);
  CHECK(fleet.select(blocks(1, 1010)).candidate == 3);
}

}  // namespace
}  // namespace kvatlas::test
