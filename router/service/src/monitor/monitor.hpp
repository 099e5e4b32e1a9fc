// Gathers and diagnoses reports, and logs each problem as it comes and goes. It is thread-safe.
#pragma once

#include "diagnosis.hpp"
#include "problem_log.hpp"
#include "routing/select/selector.hpp"

namespace kvatlas {

class Monitor {
 public:
  /// `complete` adds to a report what the fleet and the selector do not know. Both must outlive the monitor.
  Monitor(Fleet& fleet, const Selector& selector, std::function<void(Report&)> complete)
      : fleet_(fleet), selector_(selector), complete_(std::move(complete)) {}

  Report report();

  /// Call it about once a second. It logs, and tells the fleet whose feeds are cut.
  void watch();

 private:
  Fleet& fleet_;
  const Selector& selector_;
  const std::function<void(Report&)> complete_;

  std::mutex diagnosis_mutex_;
  Diagnosis diagnosis_;
  std::mutex log_mutex_;
  ProblemLog log_;
};

}  // namespace kvatlas
