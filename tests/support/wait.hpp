#pragma once

#include <chrono>
#include <thread>

#include "base/time.hpp"

namespace kvatlas::test {

/// Polls until `condition` holds. False if it did not within the time, which is generous for a busy machine.
template <typename Condition>
bool eventually(Condition condition, std::chrono::seconds limit = std::chrono::seconds(30)) {
  const auto deadline = Clock::now() + limit;
  while (!condition()) {
    if (Clock::now() > deadline) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return true;
}

}  // namespace kvatlas::test
