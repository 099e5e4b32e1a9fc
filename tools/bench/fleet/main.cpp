// What a large fleet costs a router, by thread and under each lock. A small machine cannot run such a fleet at its full
// rate, but these costs tell how many cores it would take, and whether some thread or lock would be the limit.
#include <fmt/core.h>

#include <filesystem>
#include <map>

#include "decisions.hpp"
#include "lock_times.hpp"
#include "measure.hpp"
#include "net/socket.hpp"
#include "senders.hpp"

namespace kvatlas::bench {
namespace {

constexpr std::size_t fleet_size = 2000;
constexpr std::size_t feed_threads = 4;
/// Costs are given as shares of a core, or of a lock's time, at this many stored and removed blocks a second.
constexpr double block_events_per_s = 10e6;
constexpr std::size_t rounds = std::size_t{10} * BusyWorker::steps_of_a_request;

using Sources = std::vector<std::shared_ptr<CatalogSource>>;

/// For each thread's id, its name and its CPU seconds.
std::map<std::string, std::pair<std::string, double>> thread_times() {
  std::map<std::string, std::pair<std::string, double>> threads;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    auto& [name, seconds] = threads[task.path().filename()];
    std::getline(std::ifstream(task.path() / "comm"), name);
    std::ifstream(task.path() / "schedstat") >> seconds;
    seconds *= 1e-9;
  }
  return threads;
}

Sources fill(Catalog& catalog, std::vector<BusyWorker>& workers) {
  Sources sources;
  for (BusyWorker& worker : workers) sources.emplace_back(catalog.find(worker.key))->apply(worker.fill());
  return sources;
}

void check(const Sources& sources) {
  for (const auto& source : sources) {
    const SourceCounts counts = source->counts();
    const FeedStatus status = source->status();
    if (counts.blocks[0] != BusyWorker::cache_blocks ||
        counts.unknown_names + status.gaps + status.digest_mismatches > 0) {
      throw std::runtime_error(fmt::format("the index is wrong about worker {}", source->key().worker));
    }
  }
}

/// The share of a core that each of the feed's threads needs.
Json measure_threads(Catalog& catalog, std::vector<BusyWorker>& workers, const std::unique_ptr<Sender> sender) {
  const auto senders_threads = thread_times();
  sender->connect(catalog, feed_threads);
  const Sources sources = fill(catalog, workers);
  const auto before = thread_times();
  double blocks = 0;
  for (std::size_t round = 1; round <= rounds; ++round) {
    for (std::size_t worker = 0; worker < workers.size(); ++worker) blocks += static_cast<double>(sender->send(worker));
    for (const auto& source : sources) wait_until([&] { return source->status().batches == round; });
  }
  Json shares;
  for (const auto& [id, thread] : thread_times()) {
    if (senders_threads.contains(id) || !before.contains(id)) continue;
    const double share = (thread.second - before.at(id).second) * block_events_per_s / blocks;
    if (share >= 0.005) shares[thread.first].push_back(share);
  }
  check(sources);
  return shares;
}

Json measure_locks(Catalog& catalog, std::vector<BusyWorker>& workers) {
  for (const BusyWorker& worker : workers) catalog.open(worker.key, FeedKind::log);
  const Sources sources = fill(catalog, workers);
  double blocks = 0;
  const LockTimes ingest = time_locks([&] {
    for (std::size_t turn = 0; turn < rounds * workers.size(); ++turn) {
      EventBatch events;
      BusyWorker::add(workers[turn % workers.size()].step(), events);
      sources[turn % workers.size()]->apply(events);
      blocks += static_cast<double>(events.block_count());
    }
  });
  check(sources);

  std::vector<double> dump_ms;
  std::vector<double> locked_ms;
  for (const auto& source : std::span(sources).first(100)) {
    EventBatch events;
    const double start = wall_seconds();
    locked_ms.push_back(time_locks([&] { source->dump(events); }).longest_s * 1e3);
    dump_ms.push_back((wall_seconds() - start) * 1e3);
  }
  return {{"index_bytes", catalog.memory_bytes()},
          {"busiest_lock_share", ingest.busiest_s * block_events_per_s / blocks},
          {"longest_hold_ms", ingest.longest_s * 1e3},
          {"dump_of_a_worker_ms", percentile(dump_ms, 50)},
          {"dump_locked_ms", percentile(locked_ms, 50)}};
}

template <typename Measure>
Json on_new_fleet(Measure measure) {
  Catalog catalog;
  std::vector<BusyWorker> workers;
  while (workers.size() < fleet_size) workers.emplace_back(workers.size());
  return measure(catalog, workers);
}

int run(const std::vector<std::string>& words) {
  if (words.size() != 2 || (words[1] != "decisions" && words[1] != "events")) {
    fmt::print(stderr, "usage: bench_fleet NATS_URL decisions|events\n");
    return 2;
  }
  Json report;
  if (words[1] == "decisions") {
    for (const std::size_t workers : {8, 64, 512, 2000}) {
      for (const std::uint32_t tokens : {2000, 100'000}) report.push_back(measure_decisions(workers, tokens));
    }
  } else {
    http::raise_file_limit();
    report["locks"] = on_new_fleet(measure_locks);
    report["nats"] = on_new_fleet([&](Catalog& catalog, std::vector<BusyWorker>& workers) {
      return measure_threads(catalog, workers, nats_sender(workers, words[0]));
    });
    report["zmq"] = on_new_fleet([&](Catalog& catalog, std::vector<BusyWorker>& workers) {
      return measure_threads(catalog, workers, zmq_sender(workers));
    });
  }
  fmt::print("{}\n", to_text(report));
  return 0;
}

}  // namespace
}  // namespace kvatlas::bench

int main(int argc, char** argv) { return kvatlas::bench::run_main(argc, argv, kvatlas::bench::run); }
