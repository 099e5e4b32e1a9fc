// The settings and counters of the request queue, for code that has no need of the queue itself.
#pragma once

#include "routing/select/decision.hpp"

namespace kvatlas {

struct QueueOptions {
  /// The longest that a request waits.
  Duration timeout = std::chrono::seconds(300);
  std::size_t max_requests = SIZE_MAX;
  std::size_t max_bytes = SIZE_MAX;
};

struct QueueTotals {
  std::uint64_t entered = 0;
  /// Those that left before their turn: at their deadline, because the queue was full, or because their client went.
  std::uint64_t overdue = 0;
  std::uint64_t pushed_out = 0;
  std::uint64_t abandoned = 0;
};

struct QueueFigures {
  struct Line {
    std::size_t requests = 0;
    Duration longest_wait{};
  };

  /// Only for pools with waiting requests.
  std::map<PoolName, Line> lines;
  std::size_t bytes = 0;
  QueueTotals totals;
};

}  // namespace kvatlas
