#include "scaling.hpp"

#include <fmt/core.h>

#include <cmath>
#include <numeric>

#include "base/json.hpp"
#include "passes.hpp"

namespace kvatlas::bench {
namespace {

constexpr int rounds = 5;

template <typename Run>
double median_of(Run run, int count = rounds) {
  std::vector<double> values(count);
  std::generate(values.begin(), values.end(), run);
  return percentile(values, 50);
}

void require(bool right) {
  if (!right) throw std::runtime_error("the index gave a wrong answer");
}

double operation_ns(const Trace& trace, const FleetShape& shape) {
  const Recording recording(trace, shape);
  return median_of(
      [&] {
        const Throughput result = play_in_order(recording, false);
        require(result.wrong == 0);
        return result.cpu_s * 1e9 / static_cast<double>(recording.operations());
      },
      3);
}

std::vector<StoredBlock> chain_of(std::span<const LocalHash> locals) {
  std::vector<StoredBlock> blocks;
  for (const SequenceHash hash : sequence_hashes(locals)) blocks.push_back({name_of(hash), locals[blocks.size()]});
  return blocks;
}

std::vector<Token> counting(std::size_t count) {
  std::vector<Token> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  return tokens;
}

double lookup_ns_for_each_holder(std::uint32_t holders) {
  const auto prompt = local_hashes(counting(2048), 16);
  const auto chain = chain_of(prompt);
  OurIndex index(holders);
  std::uint64_t expected = 0;
  for (std::uint32_t worker = 0; worker < holders; ++worker) {
    index.write(worker, {.stored = chain}, true);
    expected += score(worker, chain.size());
  }
  return median_of([&] {
    constexpr int lookups = 200;
    const double start = cpu_seconds();
    for (int count = 0; count < lookups; ++count) require(index.lookup(prompt) == expected);
    return (cpu_seconds() - start) * 1e9 / lookups / holders;
  });
}

/// Stores, looks up by tokens and removes one prompt.
double long_prompt_ns_for_each_token(std::size_t length) {
  const auto tokens = counting(length);
  const auto chain = chain_of(local_hashes(tokens, 16));
  std::vector<BlockName> names;
  for (auto block = chain.rbegin(); block != chain.rend(); ++block) names.push_back(block->name);
  return median_of([&] {
    Index index;
    const auto source = index.add_source(SourceId{0});
    std::vector<Match> matches;
    const double start = cpu_seconds();
    source->stored(Tier::device, std::nullopt, chain);
    index.match(tokens, 16, HashSeed::plain, matches);
    source->removed(Tier::device, names);
    require(matches.at(0).device == chain.size());
    return (cpu_seconds() - start) * 1e9 / static_cast<double>(length);
  });
}

/// Each turn ends in a block that the next turn does not keep, so each one is a branch: the worst case for runs.
double conversation_ns_for_each_block(std::size_t turns) {
  constexpr std::size_t turn_blocks = 8;
  const auto prompt = local_hashes(counting(turns * turn_blocks * 16), 16);
  const auto chain = chain_of(prompt);
  return median_of([&] {
    OurIndex index(1);
    std::size_t operations = 0;
    const double start = cpu_seconds();
    for (std::size_t done = 0; done < chain.size(); done += turn_blocks) {
      require(index.lookup(std::span(prompt).first(done + turn_blocks)) == score(0, done));
      std::vector<StoredBlock> turn(&chain[done], &chain[done] + turn_blocks);
      turn.push_back({BlockName{done}, LocalHash{done}});
      index.write(0, {.parent = done == 0 ? std::nullopt : std::optional(chain[done - 1].name), .stored = turn}, true);
      operations += done + turn_blocks + turn.size();
    }
    return (cpu_seconds() - start) * 1e9 / static_cast<double>(operations);
  });
}

struct ThreadsResult {
  double lookups_per_s;
  std::vector<double> write_lags_us;
};

/// Readers go round the first half's prompts, while the second half's events are written at a fixed rate.
ThreadsResult look_up_on(unsigned threads, const Recording& recording) {
  constexpr double seconds = 1;
  constexpr double written_blocks_per_s = 100'000;
  const auto& requests = recording.requests();
  const std::size_t half = requests.size() / 2;
  OurIndex index(recording.workers());
  for (std::size_t at = 0; at < half; ++at) write_request(index, requests[at], false);

  std::atomic<bool> stop{false};
  std::atomic<std::uint64_t> lookups{0};
  ThreadsResult result;
  const double start = wall_seconds();
  {
    Executor readers("reader", threads, threads);
    for (unsigned thread = 0; thread < threads; ++thread) {
      const bool posted = readers.post([&, at = half * thread / threads]() mutable {
        std::uint64_t done = 0;
        for (; !stop.load(std::memory_order_relaxed); ++done) index.lookup(requests[at++ % half].hashes);
        lookups += done;
      });
      if (!posted) throw std::runtime_error("cannot start a thread");
    }
    double due = start;
    for (std::size_t at = half; at < requests.size() && due < start + seconds; ++at) {
      std::this_thread::sleep_for(std::chrono::duration<double>(due - wall_seconds()));
      write_request(index, requests[at], false);
      result.write_lags_us.push_back((wall_seconds() - due) * 1e6);
      for (const auto& step : requests[at].steps) {
        due += static_cast<double>(step.stored.size() + step.removed.size()) / written_blocks_per_s;
      }
    }
    stop = true;
  }
  result.lookups_per_s = static_cast<double>(lookups) / (wall_seconds() - start);
  return result;
}

}  // namespace

void measure_growth(const Trace& trace) {
  const double base = operation_ns(trace, {});
  const double more_blocks = operation_ns(trace, {.cache_blocks = 655'360, .copies = 10});
  const double more_workers = operation_ns(trace, {.workers = 640, .copies = 10});
  fmt::print(R"({{"operation_ns": {:.2f}, "at_10x_blocks_ns": {:.2f}, "at_10x_workers_ns": {:.2f}}})"
             "\n",
             base, more_blocks, more_workers);
}

void measure_extremes() {
  fmt::print(
      R"({{"lookup_ns_per_holder_of_6400": {:.2f}, "ns_per_token_of_100k": {:.2f}, "ns_per_token_of_1m": {:.2f}, )"
      R"("ns_per_block_of_1k_turns": {:.2f}, "ns_per_block_of_10k_turns": {:.2f}}})"
      "\n",
      lookup_ns_for_each_holder(6400), long_prompt_ns_for_each_token(100'000), long_prompt_ns_for_each_token(1'000'000),
      conversation_ns_for_each_block(1000), conversation_ns_for_each_block(10'000));
}

void measure_threads(const Trace& trace) {
  const Recording recording(trace, {});
  std::vector<unsigned> counts;
  for (unsigned threads = 1; threads <= std::thread::hardware_concurrency(); threads *= 2) counts.push_back(threads);
  std::vector<std::vector<double>> rates(counts.size());
  std::vector<std::vector<double>> lags(counts.size());
  for (int round = 0; round < rounds; ++round) {
    for (std::size_t at = 0; at < counts.size(); ++at) {
      const ThreadsResult result = look_up_on(counts[at], recording);
      rates[at].push_back(result.lookups_per_s);
      lags[at].insert(lags[at].end(), result.write_lags_us.begin(), result.write_lags_us.end());
    }
  }
  nlohmann::ordered_json report;
  for (std::size_t at = 0; at < counts.size(); ++at) {
    report[std::to_string(counts[at])] = {{"lookups_per_s", std::llround(percentile(rates[at], 50))},
                                          {"write_lag_p50_us", std::llround(percentile(lags[at], 50))},
                                          {"write_lag_p99_us", std::llround(percentile(lags[at], 99))}};
  }
  fmt::print("{}\n", report.dump());
}

}  // namespace kvatlas::bench
