#include "base/executor.hpp"

#include <atomic>
#include <latch>
#include <stdexcept>
#include <vector>

#include "base/periodic_task.hpp"
#include "tests/support/catch.hpp"
#include "tests/support/wait.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;
using test::eventually;

TEST_CASE("an executor with one thread runs its tasks in order, past one that throws, before it closes") {
  std::vector<int> order;
  Executor executor("test", 1, 8);
  executor.post_or_throw([&] { order.push_back(1); });
  executor.post_or_throw([] { throw std::runtime_error("expected by the test"); });
  executor.post_or_throw([&] { order.push_back(2); });
  executor.close();
  CHECK(order == std::vector{1, 2});
  CHECK_THROWS_AS(executor.post_or_throw([] {}), std::runtime_error);
}

TEST_CASE("a full executor refuses a task and leaves it with the caller") {
  std::latch started(1), finish(1);
  Executor executor("test", 1, 1);
  executor.post_or_throw([&] {
    started.count_down();
    finish.wait();
  });
  started.wait();
  CHECK(executor.post([] {}));
  std::function<void()> task = [] {};
  const bool posted = executor.post(std::move(task));
  const bool kept = task != nullptr;  // NOLINT(bugprone-use-after-move): a refused task is not moved from
  CHECK_FALSE(posted);
  CHECK(kept);
  finish.count_down();
}

TEST_CASE("a task may destroy its own executor") {
  std::atomic<bool> posted = false, destroyed = false;
  auto executor = std::make_unique<Executor>("test", 1, 1);
  executor->post_or_throw([&] {
    eventually([&] { return posted.load(); });
    executor.reset();
    destroyed = true;
  });
  posted = true;
  CHECK(eventually([&] { return destroyed.load(); }));
}

TEST_CASE("run_in_parallel runs each job once, side by side") {
  std::vector<int> runs(100);
  std::latch first_three(3);
  run_in_parallel("test", runs.size(), 3, [&](std::size_t job) {
    if (job < 3) first_three.arrive_and_wait();
    ++runs[job];
  });
  CHECK(runs == std::vector<int>(100, 1));
}

TEST_CASE("run_in_parallel rethrows a job's exception") {
  const auto job = [](std::size_t index) {
    if (index == 5) throw std::out_of_range("five");
  };
  CHECK_THROWS_AS(run_in_parallel("test", 10, 4, job), std::out_of_range);
}

TEST_CASE("a periodic task repeats, even after its step throws") {
  std::atomic<int> steps = 0;
  const PeriodicTask task("test", 1ms, [&] {
    if (++steps == 1) throw std::runtime_error("expected by the test");
  });
  CHECK(eventually([&] { return steps >= 3; }));
}

TEST_CASE("a periodic task starts, wakes and stops without waiting for its interval") {
  std::atomic<int> steps = 0;
  PeriodicTask task("test", 24h, [&] { ++steps; });
  REQUIRE(eventually([&] { return steps == 1; }));
  task.wake();
  CHECK(eventually([&] { return steps == 2; }));
}

}  // namespace
}  // namespace kvatlas
