#include "base/standard_error.hpp"

#include <sys/wait.h>
#include <unistd.h>

#include "tests/support/catch.hpp"

#include "base/periodic_task.hpp"

namespace kvatlas {

TEST_CASE("standard error: a child can write although it was forked while another thread was writing") {
  standard_error::catch_up();
  const PeriodicTask writer("kvatlas-test", {}, [] {
    for (int i = 0; i < 1000; ++i) standard_error::catch_up();
  });
  for (int i = 0; i < 50; ++i) {
    const pid_t child = fork();
    if (child == 0) {
      alarm(30);
      standard_error::write("");
      _exit(0);
    }
    int status = -1;
    waitpid(child, &status, 0);
    REQUIRE(status == 0);
  }
}

}  // namespace kvatlas
