#include "base/stop_signal.hpp"

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <csignal>
#include <system_error>

#include "base/time.hpp"

namespace kvatlas {
namespace {

std::atomic<bool> requested{false};
std::atomic<bool> signalled{false};
std::atomic<bool> reload_requested{false};
// Never read, so it stays readable for every waiter.
std::atomic<int> wake_up{-1};

void on_signal(int /*number*/) {
  if (signalled.exchange(true)) _exit(1);
  const int saved = errno;
  request_stop();
  errno = saved;
}

void install(int number, void (*handler)(int)) {
  struct sigaction action{};
  action.sa_handler = handler;
  action.sa_flags = SA_RESTART;
  sigaction(number, &action, nullptr);
}

}  // namespace

void catch_stop_signals() {
  if (wake_up < 0) wake_up = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
  if (wake_up < 0) throw std::system_error(errno, std::generic_category(), "cannot prepare for signals");
  install(SIGTERM, on_signal);
  install(SIGINT, on_signal);
  std::signal(SIGPIPE, SIG_IGN);
  // A log that reaches the limit on a file's size then fails as it does on a full disk.
  std::signal(SIGXFSZ, SIG_IGN);
}

void catch_reload_signal() {
  install(SIGHUP, [](int) { reload_requested = true; });
}

bool take_reload_request() { return reload_requested.exchange(false); }

void request_stop() {
  requested = true;
  eventfd_write(wake_up, 1);
}

bool stop_requested() { return requested; }

void wait_for_stop() {
  while (!wait_for_stop(std::chrono::hours(1))) {
  }
}

bool wait_for_stop(std::chrono::milliseconds timeout) {
  using std::chrono::milliseconds;
  const auto deadline = Clock::now() + timeout;
  while (!requested) {
    const auto left = std::chrono::ceil<milliseconds>(deadline - Clock::now());
    if (left.count() <= 0) return false;
    pollfd waiter{wake_up, POLLIN, 0};
    poll(&waiter, 1, static_cast<int>(std::min<milliseconds>(left, std::chrono::hours(1)).count()));
  }
  return true;
}

}  // namespace kvatlas
