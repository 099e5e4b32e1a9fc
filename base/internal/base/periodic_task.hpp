// Repeats a step on a background thread. For work that happens once, see executor.hpp.
#pragma once

#include <functional>
#include <memory>

#include "base/time.hpp"

namespace kvatlas {

/// Runs `step` at once, and again `interval` after each run ends, until it is destroyed. An exception that leaves the
/// step is logged, and the task goes on. Declare it after everything that the step uses, so that it stops first.
class PeriodicTask {
 public:
  /// `name` is a literal of up to 15 characters, which the thread shows in `top` and in debuggers.
  PeriodicTask(const char* name, Duration interval, std::function<void()> step);
  /// Waits for a step that is under way.
  ~PeriodicTask();
  PeriodicTask(const PeriodicTask&) = delete;
  PeriodicTask& operator=(const PeriodicTask&) = delete;

  /// Has the step run again without waiting for the interval. It is thread-safe.
  void wake();

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
