#pragma once

#include "base/time.hpp"

namespace kvatlas {

/// A circuit breaker. After some failures in a row it opens, and lets only one probe through in each period until a
/// call succeeds.
class Breaker {
 public:
  static constexpr int threshold = 3;
  static constexpr Duration probe_period = std::chrono::seconds(2);

  bool is_open() const { return failures_ >= threshold; }
  Time last_failure() const { return last_failure_; }

  bool admit(Time now) {
    if (!is_open()) return true;
    if (now < next_probe_) return false;
    next_probe_ = now + probe_period;
    return true;
  }

  void record_failure(Time now) {
    if (!is_open()) ++failures_;
    last_failure_ = now;
    next_probe_ = now + probe_period;
  }

 private:
  int failures_ = 0;
  Time last_failure_;
  Time next_probe_;
};

}  // namespace kvatlas
