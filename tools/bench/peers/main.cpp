// Times fetches between two processes on loopback: beside a bare socket and NIXL, for one block, and with a source that
// dies or freezes. Set KVATLAS_NIXL_LIBRARY to include NIXL. docs/peers.md has the results.
#include <fmt/core.h>

#include <csignal>
#include <thread>

#include "base/environment.hpp"
#include "base/table.hpp"
#include "contenders.hpp"
#include "measure.hpp"

namespace kvatlas::bench {
namespace {

constexpr std::size_t rounds = 15;

struct Entry {
  std::string name;
  std::unique_ptr<Contender> contender;
  std::vector<double> seconds;
  std::vector<double> cpu_seconds;
};

/// The contenders take turns, so that a noisy moment hits them alike.
void compare(std::vector<Entry>& entries, std::size_t block_bytes) {
  for (std::size_t round = 0; round <= rounds; ++round) {
    for (Entry& entry : entries) {
      Contender& contender = *entry.contender;
      contender.forget();
      const double cpu = cpu_seconds() + contender.source.cpu_seconds();
      const double start = wall_seconds();
      contender.transfer();
      entry.seconds.push_back(wall_seconds() - start);
      entry.cpu_seconds.push_back(cpu_seconds() + contender.source.cpu_seconds() - cpu);
      contender.check();
    }
  }
  const double gigabytes = static_cast<double>(blocks_of_size(block_bytes) * block_bytes) / 1e9;
  std::vector<std::vector<std::string>> rows{
      {fmt::format("BLOCKS OF {} KIB", block_bytes >> 10), "GB/S", "CPU S/GB", "CPU / SOCKET'S"}};
  for (const Entry& entry : entries) {
    const double cpu = percentile(entry.cpu_seconds, 50);
    rows.push_back({entry.name, fmt::format("{:.2f}", gigabytes / percentile(entry.seconds, 50)),
                    fmt::format("{:.2f}", cpu / gigabytes),
                    fmt::format("{:.2f}", cpu / percentile(entries.front().cpu_seconds, 50))});
  }
  fmt::print("{}\n", format_table(rows));
}

void compare_all(std::size_t block_bytes) {
  std::vector<Entry> entries;
  entries.push_back({"a bare socket", bare_socket(block_bytes)});
  entries.push_back({"kvatlas", std::make_unique<Fetching>(block_bytes, "tcp")});
  entries.push_back({"kvatlas with TLS", std::make_unique<Fetching>(block_bytes, "tls")});
  if (!environment_or("KVATLAS_NIXL_LIBRARY").empty()) {
    entries.push_back({"kvatlas with NIXL", std::make_unique<Fetching>(block_bytes, "nixl")});
    for (const std::size_t readers : {1, 4}) {
      entries.push_back({fmt::format("NIXL alone, {} at once", readers), nixl_alone(block_bytes, readers)});
    }
  }
  compare(entries, block_bytes);
}

void time_one_block(std::size_t block_bytes) {
  Fetching fetching(block_bytes, "tcp");
  std::vector<double> seconds;
  for (int round = 0; round < 2000; ++round) {
    fetching.forget();
    const double start = wall_seconds();
    if (fetching.fetch(1, std::chrono::seconds(10)).get().blocks != 1) throw std::runtime_error("a fetch failed");
    seconds.push_back(wall_seconds() - start);
  }
  fmt::print("One block of {} KiB: p50 {:.2f} ms, p99 {:.2f} ms\n", block_bytes >> 10, 1e3 * percentile(seconds, 50),
             1e3 * percentile(seconds, 99));
}

/// From a kill, or from the deadline after a freeze, until a request stops waiting.
void time_failure(const char* name, int signal, std::size_t block_bytes) {
  constexpr std::chrono::milliseconds timeout(500);
  double worst = 0;
  for (int round = 0; round < 5; ++round) {
    Fetching fetching(block_bytes, "tcp");
    const double deadline = wall_seconds() + to_seconds(timeout);
    auto result = fetching.fetch(blocks_of_size(block_bytes), timeout);
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    const double start = signal == SIGKILL ? wall_seconds() : deadline;
    fetching.source.signal(signal);
    while (fetching.is_awaited()) std::this_thread::sleep_for(std::chrono::microseconds(200));
    worst = std::max(worst, wall_seconds() - start);
    if (result.get().outcome == FetchOutcome::complete) throw std::runtime_error("the fetch ended before the fault");
  }
  fmt::print("A {} source, at worst: {:.1f} ms\n", name, 1e3 * worst);
}

int run(const std::vector<std::string>& arguments) {
  if (arguments.size() == 2) return serve_blocks(arguments[0], std::stoul(arguments[1]));
  constexpr std::array<std::size_t, 2> sizes{640 << 10, 2 << 20};
  for (const std::size_t block_bytes : sizes) compare_all(block_bytes);
  for (const std::size_t block_bytes : sizes) time_one_block(block_bytes);
  time_failure("killed", SIGKILL, sizes[1]);
  time_failure("frozen", SIGSTOP, sizes[1]);
  return 0;
}

}  // namespace
}  // namespace kvatlas::bench

int main(int argc, char** argv) { return kvatlas::bench::run_main(argc, argv, kvatlas::bench::run); }
