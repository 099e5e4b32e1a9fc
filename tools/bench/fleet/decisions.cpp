#include "decisions.hpp"

#include <deque>

#include "lock_times.hpp"
#include "measure.hpp"
#include "routing/select/selector.hpp"
#include "tools/workload/trace.hpp"

namespace kvatlas::bench {
namespace {

constexpr std::uint32_t block_size = 16;
constexpr std::size_t timed_requests = 2000;

void store(CatalogSource& source, std::span<const Token> tokens) {
  const std::vector<LocalHash> locals = local_hashes(tokens, block_size);
  const std::vector<SequenceHash> names = sequence_hashes(locals);
  EventBatch events;
  const std::span<StoredBlock> blocks = events.add_stored(Tier::device, std::nullopt, locals.size());
  for (std::size_t block = 0; block < blocks.size(); ++block) blocks[block] = {name_of(names[block]), locals[block]};
  source.apply(events);
}

}  // namespace

Json measure_decisions(std::size_t workers, std::uint32_t prompt_tokens) {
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
  TraceRequest request{.input_length = prompt_tokens};
  request.hash_ids.resize(prompt_tokens / trace_block_tokens + 1);
  std::size_t number = 0;
  // Returns the CPU time of one request.
  const auto serve = [&](const auto& watch) {
    // Each prompt comes twice, so half of them match in full.
    std::fill(request.hash_ids.begin() + 1, request.hash_ids.end(), 1 + number / 2);
    fill_tokens(request, tokens);
    const Time now(std::chrono::milliseconds{number});
    const double start = cpu_seconds();
    const Prompt prompt = token_prompt(*pool, tokens, HashSeed::plain);
    const std::vector<Candidate> candidates = find_candidates(*pool, prompt);
    std::size_t winner = 0;
    watch([&] {
      Routed routed = selector.route(prompt, candidates, now).value();
      winner = routed.decision.candidate;
      routed.reservation.prefill_complete(now);
      running.push_back(std::move(routed.reservation));
      if (running.size() > workers) running.pop_front();
    });
    const double seconds = cpu_seconds() - start;
    if (number++ % 2 == 0) store(*pool->sources()[winner], tokens);
    return seconds;
  };

  const auto unwatched = [](const auto& work) { work(); };
  while (number < 4 * workers) serve(unwatched);
  std::vector<double> cpu_us;
  while (cpu_us.size() < timed_requests) cpu_us.push_back(serve(unwatched) * 1e6);
  std::vector<double> locked_us;
  while (locked_us.size() < timed_requests) {
    serve([&](const auto& work) { locked_us.push_back(time_locks(work).busiest_s * 1e6); });
  }
  return {{"workers", workers},
          {"prompt_tokens", prompt_tokens},
          {"cpu_p50_us", percentile(cpu_us, 50)},
          {"locked_p50_us", percentile(locked_us, 50)},
          {"locked_p99_us", percentile(locked_us, 99)},
          {"hit_rate", selector.statistics().total.hit_rate()}};
}

}  // namespace kvatlas::bench
