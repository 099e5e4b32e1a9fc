#include "mock_fleet.hpp"
#include "routing/openai/cache_size.hpp"

namespace kvatlas::test {
namespace {

Decision ask(MockFleet& fleet, const Tokens& tokens, const Patience& patience = {}) {
  const Prompt prompt = fleet.prompt(tokens);
  return fleet.selector.select(prompt, fleet.candidates(prompt), fleet.now, {.patience = patience}).value();
}

/// Keeps a worker of 1,024 blocks busy with conversations of 200, which take a second to compute. Each has four turns
/// in a row, and the cache holds the last four conversations.
void take_turns(MockFleet& fleet, std::uint32_t conversations, std::uint32_t turns) {
  for (std::uint32_t turn = 0; turn < turns; ++turn) {
    const std::uint32_t visit = turn / 4;
    const Tokens tokens = blocks(1 + visit % conversations, 200 + turn % 4 + 4 * (visit / conversations));
    Routed routed = fleet.route(tokens);
    routed.reservation.prefill_complete(fleet.now += Duration(1s) * routed.decision.effective_prefill_tokens / 3200);
    routed.reservation.finish(fleet.now);
    fleet.store(0, tokens);
    if (visit >= 4) fleet.remove(0, blocks(1 + (visit - 4) % conversations, 300));
  }
}

TEST_CASE("admission: while conversations evict each other, only cold turns wait") {
  MockFleet fleet(1, {}, 1024);
  take_turns(fleet, 6, 96);
  const Tokens cold = blocks(99, 200);
  CHECK(ask(fleet, cold).hold == Hold::caches);
  CHECK(ask(fleet, blocks(6, 230), {.is_behind_cold_turns = true}).hold == Hold::none);
  CHECK(ask(fleet, blocks(99, 2), {.is_behind_cold_turns = true}).hold == Hold::none);
  CHECK(ask(fleet, cold, {.used = 1}).hold == Hold::none);
  CHECK(fleet.select(cold).hold == Hold::none);
  CHECK(fleet.selector.pressures(fleet.now).begin()->second.is_overcommitted);

  fleet.now += 10s;
  CHECK(ask(fleet, cold).hold == Hold::none);
  CHECK(ask(fleet, cold, {.is_behind_cold_turns = true}).hold == Hold::caches);
}

TEST_CASE("admission: a busy pool holds nothing if no prompt returns, or if holding is off") {
  const auto hold_after = [](std::uint32_t conversations, const SelectorOptions& options) {
    MockFleet fleet(1, options, 1024);
    take_turns(fleet, conversations, 96);
    return ask(fleet, blocks(999, 400)).hold;
  };
  CHECK(hold_after(6, {}) == Hold::caches);
  CHECK(hold_after(96, {}) == Hold::none);
  CHECK(hold_after(6, {.holds_for_caches = false}) == Hold::none);
  CHECK(hold_after(6, {.policy = PolicyKind::lmetric}) == Hold::none);
}

TEST_CASE("admission: a prefix counts as evicted once a cacheful has been announced, however lately it was sent") {
  MockFleet fleet(1, {}, 1024);
  fleet.route(blocks(1, 200)).reservation.finish(fleet.now);
  CHECK(fleet.select(blocks(1, 201)).cached_tokens == 3200);
  for (std::uint32_t name = 1; name <= 6; ++name) fleet.store(0, blocks(name, 200));
  fleet.remove(0, blocks(1, 200));
  CHECK(fleet.select(blocks(1, 201)).cached_tokens == 0);
}

TEST_CASE("admission: other replicas' work counts, and refused requests do not") {
  MockFleet fleet(1, {}, 1024);
  take_turns(fleet, 6, 96);
  fleet.now += 10s;
  for (std::uint32_t request = 0; request < 10; ++request) fleet.route(blocks(100 + request, 200)).reservation.cancel();
  CHECK(ask(fleet, blocks(99, 200)).hold == Hold::none);
  const SourceLoad load{fleet.sources[0]->id(), {.requests = 2, .prefill_tokens = 9000}};
  fleet.selector.set_replica_loads("other", {&load, 1}, fleet.now);
  CHECK(ask(fleet, blocks(99, 200)).hold == Hold::caches);
}

TEST_CASE("admission: under a cap, a turn waits for its own worker only while the others are busy too") {
  MockFleet fleet(2, {.max_worker_requests = 2});
  fleet.serve(blocks(1, 100), 0);
  for (const std::uint32_t name : {2, 3}) fleet.start(blocks(name, 1), 0);
  CHECK(ask(fleet, blocks(1, 101)).candidate == 1);
  fleet.start(blocks(4, 1), 1);
  CHECK(ask(fleet, blocks(1, 101)).hold == Hold::own_worker_full);
  CHECK(ask(fleet, blocks(1, 101), {.used = 1}).candidate == 1);
  CHECK(ask(fleet, blocks(5, 101)).candidate == 1);
  fleet.start(blocks(6, 1), 1);
  CHECK(ask(fleet, blocks(5, 101), {.used = 1}).hold == Hold::all_workers_full);
}

TEST_CASE("admission: a cache's size is read from each engine's metrics") {
  const EngineDescription& vllm = description_of(EngineKind::vllm);
  const auto with_size = [&](const std::string& size) {
    return read_cache_size("# TYPE vllm:cache_config_info gauge\nvllm:cache_config_info{block_size=\"16\"," + size +
                               "num_gpu_blocks=\"9\"} 1.0\nother{kv_cache_size_tokens=\"7\"} 1\n",
                           vllm);
  };
  CHECK(with_size(R"(kv_cache_size_tokens="4096",)") == 4096);
  for (const char* bad : {"", R"(kv_cache_size_tokens="None",)", R"(kv_cache_size_tokens="-1",)"})
    CHECK(with_size(bad) == 0);
  CHECK(read_cache_size("#\nsglang:max_total_num_tokens{name=\"} 1\"} 1.6e+06\n", description_of(EngineKind::sglang)) ==
        1'600'000);
}

}  // namespace
}  // namespace kvatlas::test
