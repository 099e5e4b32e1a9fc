// A lock for many short readers and one writer that takes it seldom, and for well under a microsecond.
//
// Readers count themselves in separate cache lines, so they do not slow each other. A waiting writer goes first. Both
// sides spin before they sleep, since waking a thread takes longer than the wait. Writers must exclude each other.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <thread>

namespace kvatlas {

class ReadMostlyLock {
 public:
  void lock_shared() {
    std::atomic<unsigned>& readers = own_counter();
    while (true) {
      readers.fetch_add(1);
      if (!writing_.load()) return;
      readers.fetch_sub(1);
      wait_until([this] { return !writing_.load(); });
    }
  }

  void unlock_shared() { own_counter().fetch_sub(1, std::memory_order_release); }

  void lock() {
    writing_.store(true);
    for (const Counter& counter : counters_) wait_until([&] { return counter.readers.load() == 0; });
  }

  void unlock() { writing_.store(false, std::memory_order_release); }

 private:
  struct alignas(64) Counter {
    std::atomic<unsigned> readers{0};
  };

  std::atomic<unsigned>& own_counter() {
    static std::atomic<unsigned> threads{0};
    thread_local const unsigned own = threads.fetch_add(1, std::memory_order_relaxed);
    return counters_[own % counters_.size()].readers;
  }

  template <typename Condition>
  static void wait_until(Condition condition) {
    constexpr unsigned spins = 1000;
    for (unsigned attempt = 0; !condition(); ++attempt) {
      if (attempt >= spins) {
        std::this_thread::sleep_for(std::chrono::microseconds(20));  // the other side has lost its core
      } else {
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("isb");
#endif
      }
    }
  }

  alignas(64) std::atomic<bool> writing_{false};
  std::array<Counter, 16> counters_;
};

}  // namespace kvatlas
