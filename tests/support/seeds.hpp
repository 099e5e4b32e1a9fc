#pragma once

#include <cstdlib>
#include <string>

#include "tests/support/catch.hpp"

namespace kvatlas::test {

/// Runs a simulation for each seed, and fails for those where it returns a text. KVATLAS_SEEDS and KVATLAS_FIRST_SEED
/// choose the seeds.
inline void check_seeds(std::string (*simulate)(std::uint64_t seed), std::uint64_t usual_count) {
  const auto setting = [](const char* name, std::uint64_t fallback) {
    const char* text = std::getenv(name);
    return text == nullptr ? fallback : std::stoull(text);
  };
  const std::uint64_t first = setting("KVATLAS_FIRST_SEED", 0);
  const std::uint64_t end = first + setting("KVATLAS_SEEDS", usual_count);
  std::size_t failures = 0;
  for (std::uint64_t seed = first; seed < end && failures < 10; ++seed) {
    if (const std::string failure = simulate(seed); !failure.empty()) {
      ++failures;
      UNSCOPED_INFO("seed " << seed << ": " << failure);
    }
  }
  CHECK(failures == 0);
}

}  // namespace kvatlas::test
