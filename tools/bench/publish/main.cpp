// What publishing costs the thread that calls the block manager: the same requests, with and without a publisher.
#include <kvatlas/blockmgr/block_manager.hpp>

#include "measure.hpp"
#include "tools/workload/generate.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <ctime>

namespace {

using namespace kvatlas;

constexpr std::uint32_t block_size = 16;
constexpr std::uint32_t cache_blocks = 65536;
constexpr std::size_t max_requests = 1000;
constexpr int rounds = 15;

struct Request {
  std::vector<Token> prompt;
  std::vector<LocalHash> hashes;
  std::uint32_t output_tokens;
};

enum class Work { whole_requests, prompts, hashed_prompts };

struct Cost {
  double cpu_s;
  double wall_s;
};

Cost clocks() { return {bench::cpu_seconds(CLOCK_THREAD_CPUTIME_ID), bench::wall_seconds()}; }

void compute(Slot& slot) {
  if (!slot.allocate(slot.token_count())) throw std::runtime_error("a request is larger than the cache");
  slot.commit(slot.token_count());
}

void serve(BlockManager& manager, const Request& request, Work work) {
  Slot slot =
      work == Work::hashed_prompts ? manager.open(request.hashes, request.prompt.size()) : manager.open(request.prompt);
  slot.match();
  compute(slot);
  for (Token token = 0; work == Work::whole_requests && token < request.output_tokens; ++token) {
    slot.append({&token, 1});
    compute(slot);
  }
}

/// Without a URL nothing is published. The publisher must end up with all that the manager holds.
Cost run(const std::vector<Request>& requests, Work work, const std::string& url, std::uint64_t& stored) {
  BlockManager manager({.block_size = block_size,
                        .device_blocks = cache_blocks,
                        .publisher = PublisherOptions{.nats = {.url = url, .name_space = "bench-publish"}}});
  Publisher* publisher = manager.publisher();
  const auto flush = [&] {
    if (publisher != nullptr && !publisher->flush(std::chrono::seconds(20))) {
      throw std::runtime_error("the broker did not take the events");
    }
  };
  flush();
  const Cost start = clocks();
  for (const Request& request : requests) serve(manager, request, work);
  const Cost end = clocks();
  flush();
  const TierStats stats = manager.stats(Tier::device);
  if (publisher != nullptr && (publisher->stats().blocks != stats.cached || publisher->stats().messages_dropped != 0)) {
    throw std::runtime_error("the publisher lost events");
  }
  stored = stats.stored;
  return {end.cpu_s - start.cpu_s, end.wall_s - start.wall_s};
}

std::string compare(const std::vector<Request>& requests, Work work, const std::string& url) {
  std::vector<double> plain_s;
  std::vector<double> cpu_ratios;
  std::vector<double> wall_ratios;
  std::uint64_t stored = 0;
  for (int round = 0; round < rounds; ++round) {
    const Cost plain = run(requests, work, "", stored);
    const Cost publishing = run(requests, work, url, stored);
    plain_s.push_back(plain.cpu_s);
    cpu_ratios.push_back(publishing.cpu_s / plain.cpu_s);
    wall_ratios.push_back(publishing.wall_s / plain.wall_s);
  }
  return fmt::format(R"({{"ns_per_stored_block": {:.1f}, "added_cpu": {:.3f}, "added_wall": {:.3f}}})",
                     bench::percentile(plain_s, 50) * 1e9 / static_cast<double>(stored),
                     bench::percentile(cpu_ratios, 50) - 1, bench::percentile(wall_ratios, 50) - 1);
}

int measure(const std::vector<std::string>& words) {
  if (words.empty() || words.size() > 2 || words[0].starts_with('-')) {
    fmt::print(stderr, "usage: bench_publish NATS_URL [MOONCAKE_TRACE]\n");
    return 2;
  }
  Trace trace = words.size() == 2 ? read_trace(words[1]) : generate_trace({});
  trace.resize(std::min(trace.size(), max_requests));
  std::vector<Request> requests(trace.size());
  for (std::size_t i = 0; i < trace.size(); ++i) {
    fill_tokens(trace[i], requests[i].prompt);
    requests[i].hashes = local_hashes(requests[i].prompt, block_size);
    requests[i].output_tokens = trace[i].output_length;
  }
  fmt::print(R"({{"whole_requests": {}, "prompts": {}, "hashed_prompts": {}}})"
             "\n",
             compare(requests, Work::whole_requests, words[0]), compare(requests, Work::prompts, words[0]),
             compare(requests, Work::hashed_prompts, words[0]));
  return 0;
}

}  // namespace

int main(int argc, char** argv) { return bench::run_main(argc, argv, measure); }
