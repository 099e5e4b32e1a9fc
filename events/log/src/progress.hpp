#pragma once

#include <unistd.h>

#include <chrono>

#include "base/time.hpp"

namespace kvatlas::logs {

/// Says when a long run should report its progress: soon at first, then less often unless somebody is watching.
class ProgressTimer {
 public:
  bool due() {
    const auto now = Clock::now();
    if (now < next_) return false;
    if (isatty(STDERR_FILENO) == 0) interval_ = std::min(2 * interval_, std::chrono::seconds(60));
    next_ = now + interval_;
    return true;
  }

 private:
  std::chrono::seconds interval_{2};
  Time next_ = Clock::now() + interval_;
};

}  // namespace kvatlas::logs
