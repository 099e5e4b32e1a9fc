// A pool that is too large for one index, and for a decision to look at all of it.
#include <algorithm>

#include "mock_fleet.hpp"

namespace kvatlas::test {
namespace {

constexpr std::size_t workers = 600;

/// Its first decision, which looks at every worker, has been made.
struct LargePool : MockFleet {
  LargePool() : MockFleet(workers) { serve(blocks(999, 1)); }
};

TEST_CASE_METHOD(LargePool, "in a large pool a lookup finds every holder, by tokens and by hashes") {
  for (std::size_t worker = 0; worker < workers; worker += 3) store(worker, blocks(1, 1 + worker % 7));
  const Tokens tokens = blocks(1, 8);
  for (const auto& overlaps : {pool->match(tokens, HashSeed::plain), pool->match(local_hashes(tokens, 16))}) {
    REQUIRE(overlaps.size() == workers / 3);
    for (std::size_t at = 0; at < overlaps.size(); ++at) {
      REQUIRE(overlaps[at].source == sources[3 * at].get());
      REQUIRE(overlaps[at].device == 1 + 3 * at % 7);
    }
  }
}

TEST_CASE_METHOD(LargePool, "in a large pool each conversation returns to its worker") {
  const Tokens system = blocks(1000, 8);
  for (std::size_t worker = 0; worker < workers; ++worker) store(worker, system);
  for (std::uint32_t chat = 1; chat <= 60; ++chat) {
    const std::size_t home = serve(system + blocks(chat, 40));
    REQUIRE(serve(system + blocks(chat, 44)) == home);
  }
}

TEST_CASE_METHOD(LargePool, "in a large pool without events each conversation returns to its worker") {
  for (std::size_t worker = 0; worker < workers; ++worker) set_state(worker, SyncState::partial);
  for (std::uint32_t chat = 1; chat <= 60; ++chat) {
    Routed first = route(blocks(chat, 40));
    first.reservation.finish(now += 1s);
    REQUIRE(route(blocks(chat, 44)).decision.candidate == first.decision.candidate);
  }
}

TEST_CASE_METHOD(LargePool, "in a large pool new prompts are spread evenly") {
  for (std::uint32_t chat = 1; chat <= 2 * workers; ++chat) start(blocks(chat + 1000, 4));
  CHECK(std::ranges::max(active_requests()) <= 3);
  CHECK(std::ranges::count(active_requests(), 0) < 6);
}

TEST_CASE_METHOD(LargePool,
                 "in a large pool the only eligible worker is found, and the holder is named as passed over") {
  store(17, blocks(1, 20));
  Routed routed = route(blocks(1, 20), 433);
  CHECK(routed.decision.candidate == 433);
  CHECK(load(433).requests == 1);
  CHECK(routed.reservation.finish(now).passed_over.value().source == sources[17]->key());
}

TEST_CASE_METHOD(LargePool, "in a large pool an explanation lists every worker") {
  CHECK(select(blocks(1, 4)).costs.size() == workers);
}

}  // namespace
}  // namespace kvatlas::test
