// Skips a test that cannot run on this machine, in the same way under Catch2 version 2 and 3.
//
// A test program in which anything was skipped exits with `skip_status`, and ctest reports all of it as skipped. So
// give such cases a tag, and register that tag as a test of its own in tests/CMakeLists.txt.
#pragma once

namespace kvatlas::test {

inline constexpr int skip_status = 77;
inline bool any_skipped = false;

}  // namespace kvatlas::test

#define SKIP_TEST(reason)                \
  do {                                   \
    WARN("skipped: " << (reason));       \
    ::kvatlas::test::any_skipped = true; \
    return;                              \
  } while (false)
