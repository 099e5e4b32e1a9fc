#if __has_include(<catch2/catch_session.hpp>)
#include <catch2/catch_session.hpp>
#else
#define CATCH_CONFIG_RUNNER
#include <catch2/catch.hpp>
#endif

#include "tests/support/skip.hpp"

int main(int argc, char** argv) {
  // Catch2 may return the number of failures, which could equal the status for a skip.
  if (Catch::Session().run(argc, argv) != 0) return 1;
  return kvatlas::test::any_skipped ? kvatlas::test::skip_status : 0;
}
