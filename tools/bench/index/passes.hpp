// The two ways in which a recording is played. peers/src/lib.rs does the same for the peers.
#pragma once

#include <atomic>
#include <thread>

#include "base/executor.hpp"
#include "measure.hpp"
#include "our_index.hpp"

namespace kvatlas::bench {

struct Throughput {
  double cpu_s = 0;
  std::int64_t resident_bytes = 0;
  /// Lookups whose answer differed from the model's.
  std::size_t wrong = 0;
};

inline void write_request(OurIndex& index, const Recording::Request& request, bool single_removals) {
  for (const Recording::Step& step : request.steps) index.write(request.worker, step, single_removals);
}

/// Plays each request's lookup and then its events, on one thread.
inline Throughput play_in_order(const Recording& recording, bool single_removals) {
  // The C library's locks are cheaper in a process that has never had a second thread, and no service is like that.
  std::thread([] {}).join();
  Throughput result;
  const std::int64_t bytes = resident_bytes();
  const double start = cpu_seconds();
  OurIndex index(recording.workers());
  for (const Recording::Request& request : recording.requests()) {
    result.wrong += index.lookup(request.hashes) != request.checksum;
    write_request(index, request, single_removals);
  }
  result.cpu_s = cpu_seconds() - start;
  result.resident_bytes = resident_bytes() - bytes;
  return result;
}

/// Starts each lookup on one thread just as the previous request's events start on another, and returns the lookups'
/// times in microseconds. Each prompt is first copied into the reader's CPU cache, where a freshly hashed prompt would
/// be.
inline std::vector<double> play_beside_writes(const Recording& recording, bool single_removals) {
  const auto& requests = recording.requests();
  OurIndex index(recording.workers());
  std::vector<double> times_us;
  times_us.reserve(requests.size());
  std::atomic<std::size_t> ready{0};
  std::atomic<std::size_t> started{0};
  const auto wait_for = [](const std::atomic<std::size_t>& counter, std::size_t value) {
    while (counter < value) std::this_thread::yield();
  };
  Executor reader("reader", 1, 1);
  const bool posted = reader.post([&] {
    std::vector<LocalHash> prompt;
    for (std::size_t turn = 1; turn < requests.size(); ++turn) {
      prompt.assign(requests[turn].hashes.begin(), requests[turn].hashes.end());
      ready = turn;
      wait_for(started, turn);
      const double start = wall_seconds();
      [[maybe_unused]] const volatile std::uint64_t answer = index.lookup(prompt);
      times_us.push_back((wall_seconds() - start) * 1e6);
    }
  });
  if (!posted) throw std::runtime_error("cannot start a thread");
  for (std::size_t turn = 1; turn < requests.size(); ++turn) {
    wait_for(ready, turn);
    started = turn;
    write_request(index, requests[turn - 1], single_removals);
  }
  reader.close();
  return times_us;
}

}  // namespace kvatlas::bench
