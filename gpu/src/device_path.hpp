// Transfers that the GPU carries out alone: between its memory and pinned memory, and within its memory.
#pragma once

#include "job.hpp"

namespace kvatlas::gpu {

/// Serves one direction, so that a load never waits behind a store.
class DevicePath {
 public:
  static bool serves(const Storage& from, const Storage& to);

  void start(const std::shared_ptr<Job>& job);
  void close() { watcher_.close(); }

 private:
  /// Waits for each job in turn, and completes it.
  Executor watcher_{"kvatlas-gpu", 1, max_waiting_tasks};
  /// An estimate of the unfinished work, both queued here and already given to CUDA.
  std::shared_ptr<std::atomic<std::size_t>> backlog_ = std::make_shared<std::atomic<std::size_t>>(0);
};

}  // namespace kvatlas::gpu
