// Plays one workload to indexer services that are already running. service_peers.py starts them.
#include <fmt/core.h>

#include <algorithm>
#include <list>

#include "base/json.hpp"
#include "contender.hpp"
#include "measure.hpp"
#include "trace_source.hpp"

namespace kvatlas::bench {
namespace {

constexpr const char* usage =
    "usage: bench_service TRACE REQUESTS BLOCK_SIZE CACHE_TOKENS random|prefix-aware URL PID [URL PID]...\n"
    "An empty TRACE is the generated workload. At most REQUESTS of it are played.\n";

/// Queries miss what their own round stores, so a round must be short beside the time between a conversation's turns.
constexpr std::size_t round_requests = 200;

int run(const std::vector<std::string>& words) {
  if (words.size() < 7 || words.size() % 2 == 0) {
    fmt::print(stderr, "{}", usage);
    return 2;
  }
  Trace trace = load_trace(words[words[0].empty() ? 1 : 0], worker_count);
  trace.resize(std::min(trace.size(), std::stoul(words[1])));
  const auto block_size = static_cast<std::uint32_t>(std::stoul(words[2]));
  const FleetShape shape{block_size, worker_count, static_cast<std::uint32_t>(std::stoul(words[3]) / block_size),
                         words[4] == "prefix-aware"};
  std::list<Contender> contenders;
  std::vector<Contender*> turns;
  for (std::size_t i = 5; i < words.size(); i += 2) {
    turns.push_back(&contenders.emplace_back(words[i], std::stoi(words[i + 1]), block_size));
  }

  RoundBuilder builder(block_size);
  Round total;
  const auto play_round = [&] {
    const Round round = builder.finish();
    for (Contender* contender : turns) contender->play(round);
    std::ranges::rotate(turns, turns.begin() + 1);
    total.events += round.events;
    total.blocks += round.blocks;
    total.prompt_tokens += round.prompt_tokens;
  };
  play_requests(trace, shape, [&](const PlayedRequest& request) {
    builder.add(request);
    if (builder.requests() == round_requests) play_round();
  });
  if (builder.requests() > 0) play_round();

  Json report{{"queries", trace.size()},
              {"prompt_tokens", total.prompt_tokens},
              {"events", total.events},
              {"blocks", total.blocks}};
  for (const Contender& contender : contenders) {
    const auto& [query_s, ingest_s, wrong] = contender.costs();
    report["contenders"].push_back({{"query_cpu_s", query_s}, {"ingest_cpu_s", ingest_s}, {"wrong_answers", wrong}});
  }
  fmt::print("{}\n", to_text(report));
  return 0;
}

}  // namespace
}  // namespace kvatlas::bench

int main(int argc, char** argv) { return kvatlas::bench::run_main(argc, argv, kvatlas::bench::run); }
