// The index's benchmarks. tools/bench/index_peers.py runs them beside the peers.
#include <fmt/core.h>

#include "contenders.hpp"
#include "passes.hpp"
#include "scaling.hpp"
#include "trace_source.hpp"

namespace kvatlas::bench {
namespace {

constexpr const char* usage = R"(usage: bench_index COMMAND, where a TRACE is a file or a number of requests to generate
  record TRACE FILE BLOCK_SIZE CACHE_BLOCKS random|prefix-aware tail-first|head-first
  play FILE kvatlas|plain throughput|latency single|batched
  growth TRACE
  threads TRACE
  extremes
)";

void record(const std::vector<std::string>& words) {
  const FleetShape shape{.block_size = static_cast<std::uint32_t>(std::stoul(words[3])),
                         .cache_blocks = static_cast<std::uint32_t>(std::stoul(words[4])),
                         .prefix_aware = words[5] == "prefix-aware"};
  const Recording recording(load_trace(words[1]), shape, words[6] == "head-first");
  recording.save(words[2]);
  fmt::print("{{\"operations\": {}, \"held_blocks\": {}}}\n", recording.operations(), recording.held_blocks());
}

void play(const std::vector<std::string>& words) {
  const Recording recording(words[1]);
  const bool single = words[4] == "single";
  if (words[3] == "latency") {
    if (words[2] == "plain") throw std::invalid_argument("the plain index takes no lookups beside writes");
    const auto times_us = play_beside_writes<OurIndex>(recording, single);
    fmt::print("{{\"p50_us\": {}, \"p99_us\": {}}}\n", percentile(times_us, 50), percentile(times_us, 99));
    return;
  }
  const Throughput result =
      words[2] == "plain" ? play_in_order<PlainIndex>(recording, single) : play_in_order<OurIndex>(recording, single);
  fmt::print("{{\"cpu_s\": {}, \"resident_bytes\": {}, \"wrong\": {}}}\n", result.cpu_s, result.resident_bytes,
             result.wrong);
}

int run(const std::vector<std::string>& words) {
  const auto is = [&](std::string_view command, std::size_t size) {
    return words.size() == size && words[0] == command;
  };
  if (is("record", 7)) {
    record(words);
  } else if (is("play", 5)) {
    play(words);
  } else if (is("growth", 2)) {
    measure_growth(load_trace(words[1]));
  } else if (is("threads", 2)) {
    measure_threads(load_trace(words[1]));
  } else if (is("extremes", 1)) {
    measure_extremes();
  } else {
    fmt::print(stderr, "{}", usage);
    return 2;
  }
  return 0;
}

}  // namespace
}  // namespace kvatlas::bench

int main(int argc, char** argv) { return kvatlas::bench::run_main(argc, argv, kvatlas::bench::run); }
