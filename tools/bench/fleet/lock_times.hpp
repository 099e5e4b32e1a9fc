// Times how long this thread holds each mutex. The program replaces the C library's lock and unlock functions for that,
// so the code that is measured is the product's own.
#pragma once

#include <functional>

namespace kvatlas::bench {

struct LockTimes {
  /// The total for the mutex that was held the most. Other threads could not have used it meanwhile.
  double busiest_s = 0;
  /// The longest single hold of any mutex.
  double longest_s = 0;
};

/// `work` must not wait on a condition variable.
LockTimes time_locks(const std::function<void()>& work);

}  // namespace kvatlas::bench
