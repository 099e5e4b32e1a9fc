// Plays one workload to indexer services that are already running. service_peers.py starts them.
#include <fmt/core.h>

#include <algorithm>
#include <list>

#include "base/json.hpp"
#include "contender.hpp"
#include "measure.hpp"
#include "workload.hpp"

namespace kvatlas::bench {
namespace {

constexpr const char* usage =
    "usage: bench_service WORKLOAD TRACE BLOCK_SIZE SHARE URL PID [URL PID]...\n"
    "An empty TRACE stands for generated traffic.\n";

/// Queries miss what their own round stores, so a round must be short beside the time between a conversation's turns.
constexpr std::size_t max_round_requests = 400;
constexpr std::size_t least_rounds = 3;

int run(const std::vector<std::string>& words) {
  if (words.size() < 6 || words.size() % 2 != 0) {
    fmt::print(stderr, "{}", usage);
    return 2;
  }
  const auto block_size = static_cast<std::uint32_t>(std::stoul(words[2]));
  const auto [trace, shape] = load_workload(words[0], words[1], block_size, std::stod(words[3]));

  std::list<Contender> contenders;
  std::vector<Contender*> turns;
  for (std::size_t i = 4; i < words.size(); i += 2) {
    turns.push_back(&contenders.emplace_back(words[i], std::stoi(words[i + 1]), block_size));
  }

  const std::size_t round_requests = std::min(max_round_requests, trace.size() / least_rounds + 1);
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
