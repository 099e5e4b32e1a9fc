// What every benchmark program needs: clocks, memory, percentiles and its main function.
#pragma once

#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <ctime>
#include <fstream>
#include <thread>
#include <vector>

#include "base/time.hpp"

namespace kvatlas::bench {

/// Reads a CPU clock, by default that of this whole process.
inline double cpu_seconds(clockid_t clock = CLOCK_PROCESS_CPUTIME_ID) {
  timespec time{};
  if (clock_gettime(clock, &time) != 0) throw std::runtime_error("the measured process has exited");
  return static_cast<double>(time.tv_sec) + static_cast<double>(time.tv_nsec) * 1e-9;
}

inline double wall_seconds() { return to_seconds(Clock::now().time_since_epoch()); }

inline std::int64_t resident_bytes() {
  std::int64_t pages = 0;
  std::ifstream("/proc/self/statm") >> pages >> pages;
  return pages * sysconf(_SC_PAGESIZE);
}

/// Returns how long it waited.
template <typename Condition>
double wait_until(Condition condition, std::chrono::microseconds poll = std::chrono::milliseconds(1)) {
  const double start = wall_seconds();
  while (!condition()) {
    if (wall_seconds() - start > 60) throw std::runtime_error("the index did not catch up within a minute");
    std::this_thread::sleep_for(poll);
  }
  return wall_seconds() - start;
}

inline double percentile(std::vector<double> values, std::size_t percent) {
  std::sort(values.begin(), values.end());
  return values.at(values.size() * percent / 100);
}

/// Passes the arguments to `run`, and turns an exception into a message and the exit status 1.
inline int run_main(int argc, char** argv, int (*run)(const std::vector<std::string>&)) {
  try {
    return run({argv + 1, argv + argc});
  } catch (const std::exception& error) {
    std::fprintf(stderr, "%s: %s\n", argv[0], error.what());
    return 1;
  }
}

}  // namespace kvatlas::bench
