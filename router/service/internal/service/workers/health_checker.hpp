// Asks every worker that has a URL for /health and /v1/models, again and again, and tells the fleet what it learns.
#pragma once

#include "proxy/options.hpp"
#include "routing/fleet.hpp"

namespace kvatlas {

struct HealthOptions {
  EngineAccess engines;
  /// A new worker is checked at once, and a failing one four times as often.
  Duration interval = std::chrono::seconds(2);
  Duration timeout = std::chrono::seconds(5);
};

/// Create and destroy it from a thread that is not one of the pool's.
class HealthChecker {
 public:
  HealthChecker(http::LoopPool& loops, HealthOptions options, Fleet& fleet);
  ~HealthChecker();

 private:
  class Impl;
  http::LoopPool& loops_;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
