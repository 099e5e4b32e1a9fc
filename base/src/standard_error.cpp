#include "base/standard_error.hpp"

#include <fmt/core.h>
#include <pthread.h>
#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>
#include <string>
#include <utility>

#include "base/time.hpp"
#include "write_without_waiting.hpp"

namespace kvatlas::standard_error {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_backlog_bytes = 64 << 10;
constexpr Duration wait_at_exit = 1s;

struct Backlog {
  /// Requires the mutex.
  void write_out(std::chrono::milliseconds patience = {}) {
    while (!text.empty()) {
      const auto written = write_without_waiting(STDERR_FILENO, text, patience);
      if (written == 0U) return;
      if (!written) dropped += static_cast<std::uint64_t>(std::ranges::count(text, '\n'));
      text.erase(0, written.value_or(text.size()));
      if (written && text.empty() && dropped > announced) {
        text = fmt::format("kvatlas: {} log lines were dropped, because standard error did not take them\n",
                           dropped - announced);
        announced = dropped;
      }
    }
  }

  std::mutex mutex;
  std::string text;
  std::uint64_t dropped = 0;
  std::uint64_t announced = 0;
};

Backlog& backlog();

void finish() {
  const Time deadline = Clock::now() + wait_at_exit;
  const std::lock_guard lock(backlog().mutex);
  while (!backlog().text.empty() && Clock::now() < deadline) backlog().write_out(50ms);
}

/// The parent writes the lines that were waiting.
void start_child() {
  backlog().text.clear();
  backlog().announced = backlog().dropped;
  backlog().mutex.unlock();
}

Backlog& backlog() {
  // It is never destroyed, because background threads may log while the process exits.
  static auto* const instance = [] {
    pthread_atfork([] { backlog().mutex.lock(); }, [] { backlog().mutex.unlock(); }, start_child);
    std::atexit(finish);
    return new Backlog;
  }();
  return *instance;
}

}  // namespace

void write(std::string_view line) {
  Backlog& waiting = backlog();
  const std::lock_guard lock(waiting.mutex);
  waiting.write_out();
  if (waiting.text.size() >= max_backlog_bytes) {
    ++waiting.dropped;
    return;
  }
  waiting.text += line;
  waiting.write_out();
}

void catch_up() {
  const std::lock_guard lock(backlog().mutex);
  backlog().write_out();
}

std::uint64_t dropped_lines() {
  const std::lock_guard lock(backlog().mutex);
  return backlog().dropped;
}

}  // namespace kvatlas::standard_error
