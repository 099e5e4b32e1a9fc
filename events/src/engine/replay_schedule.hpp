// Decides when to ask an engine's replay socket for batches, and when to stop waiting for its answer. It reads no
// clock.
#pragma once

#include "base/time.hpp"

namespace kvatlas {

class ReplaySchedule {
 public:
  /// After this many requests in a row that bring nothing new, what they asked for counts as lost.
  static constexpr int max_attempts = 3;

  /// Whether a request is open.
  bool asking() const { return asking_; }
  bool due(Time now) const { return !asking_ && now >= next_request_; }
  /// Engines look for requests every 100 ms. Each attempt in a row gets a second longer.
  bool timed_out(Time now) const { return asking_ && now - last_heard_ >= std::chrono::seconds(1 + failures_); }

  void ask(Time now) {
    asking_ = true;
    last_heard_ = now;
  }
  void heard(Time now) { last_heard_ = now; }
  void progressed() { failures_ = 0; }
  void ask_soon() { next_request_ = Time::min(); }
  /// Drops the open request, whose answer no longer fits.
  void start_over() { *this = {}; }

  /// Schedules a check for shortly after the stream goes quiet. If the last batch before a pause is lost, no later
  /// batch reveals the gap.
  void live_batch(Time now) { next_request_ = now + std::chrono::milliseconds(500); }

  void rest(Time now) {
    start_over();
    next_request_ = now + std::chrono::seconds(1);
  }

  /// Ends a request that left something missing. False if it was the last attempt.
  bool try_again() {
    asking_ = false;
    ask_soon();
    return ++failures_ < max_attempts;
  }

 private:
  bool asking_ = false;
  int failures_ = 0;
  Time next_request_ = Time::min();
  Time last_heard_;
};

}  // namespace kvatlas
