// The CPU time of routing one request: hashing, the index lookup, the decision, and the reservation's whole life.
//
// Every worker holds the system prompt, which is the worst case for the lookup and for the history.
#include <fmt/core.h>

#include <algorithm>
#include <deque>

#include "measure.hpp"
#include "routing/select/selector.hpp"
#include "tools/workload/trace.hpp"

namespace kvatlas::bench {
namespace {

constexpr std::uint32_t block_size = 16;
constexpr std::size_t requests = 3000;

void store(CatalogSource& source, std::span<const Token> tokens) {
  const std::vector<LocalHash> locals = local_hashes(tokens, block_size);
  const std::vector<SequenceHash> names = sequence_hashes(locals);
  EventBatch events;
  const std::span<StoredBlock> blocks = events.add_stored(Tier::device, std::nullopt, locals.size());
  for (std::size_t block = 0; block < blocks.size(); ++block) blocks[block] = {name_of(names[block]), locals[block]};
  source.apply(events);
}

void measure(std::size_t workers, std::uint32_t prompt_tokens) {
  std::vector<Token> tokens;
  fill_tokens({.input_length = trace_block_tokens, .hash_ids = {0}}, tokens);
  Catalog catalog;
  for (std::size_t worker = 0; worker < workers; ++worker) {
    const auto source = catalog.open({.model = "m", .worker = std::to_string(worker)}, FeedKind::log);
    source->set_info({.block_size = block_size, .capacity_blocks = {65536}});
    source->update_status([](FeedStatus& status) { status.state = SyncState::exact; });
    store(*source, tokens);
  }
  const std::shared_ptr<const Pool> pool = catalog.pool("m", "default");

  Selector selector;
  std::deque<Reservation> running;
  std::vector<double> lookup_us;
  std::vector<double> selector_us;
  TraceRequest request{.input_length = prompt_tokens};
  request.hash_ids.resize(prompt_tokens / trace_block_tokens + 1);
  for (std::size_t number = 0; number < requests; ++number) {
    // Each prompt comes twice, so half of them match in full.
    std::fill(request.hash_ids.begin() + 1, request.hash_ids.end(), 1 + number / 2);
    fill_tokens(request, tokens);
    const Time now(std::chrono::milliseconds{number});

    const double start = cpu_seconds();
    const Prompt prompt = token_prompt(*pool, tokens, HashSeed::plain);
    const std::vector<Candidate> candidates = find_candidates(*pool, prompt);
    const double looked_up = cpu_seconds();
    Routed routed = selector.route(prompt, candidates, now).value();
    routed.reservation.prefill_complete(now);
    running.push_back(std::move(routed.reservation));
    if (running.size() > workers) running.pop_front();
    selector_us.push_back((cpu_seconds() - looked_up) * 1e6);
    lookup_us.push_back((looked_up - start) * 1e6);
    if (number % 2 == 0) store(*pool->sources()[routed.decision.candidate], tokens);
  }
  fmt::print("{:7}  {:7}  {:15.1f}  {:8.1f}  {:12.1f}  {:7.1f}%\n", workers, prompt_tokens, percentile(lookup_us, 50),
             percentile(selector_us, 50), percentile(selector_us, 99), 100 * selector.statistics().total.hit_rate());
}

}  // namespace
}  // namespace kvatlas::bench

int main() {
  fmt::print("CPU microseconds a request\nWorkers   Tokens  Hash and lookup  Selector  Selector p99  Hit rate\n");
  for (const std::size_t workers : {8, 64, 512}) {
    for (const std::uint32_t tokens : {2000, 100000}) kvatlas::bench::measure(workers, tokens);
  }
}
