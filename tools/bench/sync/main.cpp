// Publishers, a real nats-server and an indexer. Each command prints one JSON object.
#include <kvatlas/transport/publisher.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <random>
#include <thread>

#include "base/random.hpp"
#include "feeds/nats_feed.hpp"
#include "measure.hpp"
#include "transport/nats_connection.hpp"

namespace kvatlas::bench {
namespace {

using namespace std::chrono_literals;

constexpr const char* usage = "usage: bench_sync NATS_URL (cold-start | delay | churn MINUTES)\n";
constexpr std::size_t fleet_size = 64;
constexpr std::size_t chain_blocks = 512;
constexpr std::size_t cache_chains = 65536 / chain_blocks;

/// A full cache of random prompts, first in, first out.
class Worker {
 public:
  Worker(const std::string& url, std::size_t number)
      : publisher_({.nats = {.url = url},
                    .source = {.model = "m", .worker = std::to_string(number)},
                    .info = {.block_size = 16}}) {
    while (chains_.size() < cache_chains) serve();
    if (!publisher_.flush(60s)) throw std::runtime_error("no nats-server answers at " + url);
  }

  /// Returns the new prompt.
  std::vector<LocalHash> serve(std::size_t blocks = chain_blocks) {
    if (chains_.size() == cache_chains) {
      publisher_.removed(Tier::device, chains_.front());
      chains_.pop_front();
    }
    std::vector<StoredBlock> chain(blocks);
    std::vector<LocalHash> prompt;
    std::vector<BlockName>& names = chains_.emplace_back();
    for (StoredBlock& block : chain)
      block = {names.emplace_back(BlockName{random_()}), prompt.emplace_back(LocalHash{random_()})};
    publisher_.stored(Tier::device, std::nullopt, chain);
    return prompt;
  }

 private:
  std::mt19937_64 random_{random_word()};
  std::deque<std::vector<BlockName>> chains_;
  Publisher publisher_;
};

std::vector<std::unique_ptr<Worker>> start_fleet(const std::string& url) {
  std::vector<std::unique_ptr<Worker>> fleet;
  while (fleet.size() < fleet_size) fleet.push_back(std::make_unique<Worker>(url, fleet.size()));
  return fleet;
}

double seconds_until_exact(const Catalog& catalog, std::size_t workers) {
  const auto full_and_exact = [](const auto& source) {
    return source->vitals().state == SyncState::exact && source->vitals().blocks[0] == cache_chains * chain_blocks;
  };
  return wait_until(
      [&] { return std::ranges::count_if(catalog.sources(), full_and_exact) == static_cast<long>(workers); }, 5ms);
}

void cold_start(const std::string& url) {
  const auto fleet = start_fleet(url);
  std::vector<double> times(5);
  for (double& time : times) {
    Catalog catalog;
    const auto feed = open_nats_feed(catalog, {.url = url});
    time = seconds_until_exact(catalog, fleet.size());
  }
  fmt::print("{{\"median_s\": {:.2f}, \"max_s\": {:.2f}}}\n", percentile(times, 50), percentile(times, 99));
}

void delay(const std::string& url) {
  Catalog catalog;
  const auto feed = open_nats_feed(catalog, {.url = url});
  Worker worker(url, 0);
  seconds_until_exact(catalog, 1);
  std::atomic<std::size_t> received{0};
  NatsConnection sender({.url = url}, "sender");
  NatsConnection receiver({.url = url}, "receiver");
  receiver.subscribe("bare", [&](const NatsMessage&) { ++received; });
  receiver.flush(10s);

  const auto pool = catalog.pool("m", "default");
  std::vector<double> ours;
  std::vector<double> bare;
  while (ours.size() < 1000) {
    double start = wall_seconds();
    const auto prompt = worker.serve(1);
    wait_until([&] { return !pool->match(prompt).empty(); }, 1us);
    ours.push_back((wall_seconds() - start) * 1e6);
    std::this_thread::sleep_for(2ms);
    start = wall_seconds();
    sender.publish("bare", std::string(100, 'x'));
    wait_until([&] { return received > bare.size(); }, 1us);
    bare.push_back((wall_seconds() - start) * 1e6);
    std::this_thread::sleep_for(2ms);
  }
  fmt::print("{{\"first_hit_p50_us\": {:.0f}, \"bare_message_p50_us\": {:.0f}}}\n", percentile(ours, 50),
             percentile(bare, 50));
}

/// 100,000 blocks a second are stored and as many removed, and a worker restarts every ten seconds.
void churn(const std::string& url, int minutes) {
  Catalog catalog;
  const auto feed = open_nats_feed(catalog, {.url = url});
  auto fleet = start_fleet(url);
  constexpr std::size_t requests_a_minute = 12'000;
  std::vector<std::int64_t> resident_mb;
  std::vector<std::size_t> index_mb;
  auto due = Clock::now();
  for (std::size_t request = 1; std::ssize(resident_mb) < minutes; ++request) {
    std::this_thread::sleep_until(due += 60'000'000us / requests_a_minute);
    fleet[request % fleet_size]->serve();
    if (request % requests_a_minute == 0) {
      seconds_until_exact(catalog, fleet_size);
      resident_mb.push_back(resident_bytes() / 1'000'000);
      index_mb.push_back(catalog.memory_bytes() / 1'000'000);
    }
    if (request % (requests_a_minute / 6) == 0) {
      const std::size_t number = request / 7 % fleet_size;
      fleet[number].reset();
      fleet[number] = std::make_unique<Worker>(url, number);
    }
  }
  fmt::print("{{\"resident_mb_by_minute\": [{}], \"index_mb_by_minute\": [{}]}}\n", fmt::join(resident_mb, ", "),
             fmt::join(index_mb, ", "));
}

int run(const std::vector<std::string>& words) {
  if (words.size() == 2 && words[1] == "cold-start") {
    cold_start(words[0]);
  } else if (words.size() == 2 && words[1] == "delay") {
    delay(words[0]);
  } else if (words.size() == 3 && words[1] == "churn") {
    churn(words[0], std::stoi(words[2]));
  } else {
    fmt::print(stderr, "{}", usage);
    return 2;
  }
  return 0;
}

}  // namespace
}  // namespace kvatlas::bench

int main(int argc, char** argv) { return kvatlas::bench::run_main(argc, argv, kvatlas::bench::run); }
