// Transfers that the GPU carries out alone: between its memory and pinned memory, and within its memory.
#pragma once

#include "gpu/src/job.hpp"
#include "gpu/src/work_queue.hpp"

namespace kvatlas::gpu {

/// Serves one direction, so that a load never waits behind a store.
class DevicePath {
 public:
  static bool serves(const Storage& from, const Storage& to);

  void start(const std::shared_ptr<Job>& job);
  void close() { watcher_.close(); }

 private:
  /// Waits for each job in turn, and completes it.
  WorkQueue watcher_{1};
  /// A measure of the work that CUDA has been given, or is yet to be.
  std::shared_ptr<std::atomic<std::size_t>> backlog_ = std::make_shared<std::atomic<std::size_t>>(0);
};

}  // namespace kvatlas::gpu
