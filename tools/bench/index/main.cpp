// The index's benchmarks. tools/bench/index_peers.py runs them beside the peers.
#include <fmt/core.h>

#include "passes.hpp"
#include "scaling.hpp"
#include "workload.hpp"

namespace kvatlas::bench {
namespace {

constexpr const char* usage = R"(usage: bench_index COMMAND, where an empty TRACE stands for generated traffic
  record FILE WORKLOAD TRACE BLOCK_SIZE SHARE tail-first|head-first
  play FILE throughput|latency single|joined
  growth TRACE
  threads TRACE
  extremes
)";

void record(const std::vector<std::string>& words) {
  const Workload workload = load_workload(words[2], words[3], std::stoul(words[4]), std::stod(words[5]));
  const Recording recording(workload.trace, workload.fleet, words[6] == "head-first");
  recording.save(words[1]);
  fmt::print("{{\"lookups\": {}, \"operations\": {}, \"held_blocks\": {}}}\n", recording.requests().size(),
             recording.operations(), recording.held_blocks());
}

void play(const std::vector<std::string>& words) {
  const Recording recording(words[1]);
  const bool single = words[3] == "single";
  if (words[2] == "latency") {
    const auto times_us = play_beside_writes(recording, single);
    fmt::print("{{\"p50_us\": {}, \"p99_us\": {}}}\n", percentile(times_us, 50), percentile(times_us, 99));
    return;
  }
  const Throughput result = play_in_order(recording, single);
  fmt::print("{{\"cpu_s\": {}, \"resident_bytes\": {}, \"wrong\": {}}}\n", result.cpu_s, result.resident_bytes,
             result.wrong);
}

int run(const std::vector<std::string>& words) {
  const auto is = [&](std::string_view command, std::size_t size) {
    return words.size() == size && words[0] == command;
  };
  if (is("record", 7)) {
    record(words);
  } else if (is("play", 4)) {
    play(words);
  } else if (is("growth", 2)) {
    measure_growth(load_workload("chat", words[1], 16, 1).trace);
  } else if (is("threads", 2)) {
    measure_threads(load_workload("chat", words[1], 16, 1).trace);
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
