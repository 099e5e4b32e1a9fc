// What the selector has learnt of fetches, for one source or for a whole pool. The selector's lock guards it.
#pragma once

#include "routing/select/decision.hpp"

namespace kvatlas::routing {

/// The speed of the latest fetches.
class LinkRate {
 public:
  void add(double tokens, double seconds, Time now) {
    // A trial after a long pause says more about the link than all that came before it.
    const double kept = is_stale(now) ? 0.05 : 0.8;
    tokens_ = tokens_ * kept + tokens;
    seconds_ = seconds_ * kept + seconds;
    measured_ = now;
  }

  /// 0 until it has been measured.
  double tokens_per_s() const { return seconds_ > 0 ? tokens_ / seconds_ : 0; }
  bool is_stale(Time now) const { return now - measured_ > std::chrono::minutes(1); }

 private:
  double tokens_ = 0;
  double seconds_ = 0;
  Time measured_;
};

/// Keeps a source out of fetches, in one direction, after it has failed a few in a row. It gets one more try each time
/// that its rest is over.
class FailureStreak {
 public:
  static constexpr int failures_to_rest = 3;
  static constexpr Duration rest = std::chrono::seconds(10);

  void succeeded() { failures_ = 0; }
  void failed(std::string_view how, Time now) {
    failures_ = std::min(failures_ + 1, failures_to_rest);
    how_ = how;
    last_ = now;
  }

  bool is_resting(Time now) const { return failures_ == failures_to_rest && now - last_ < rest; }
  /// Empty unless it has failed often enough to rest.
  std::string_view cause() const { return failures_ == failures_to_rest ? how_ : ""; }

 private:
  int failures_ = 0;
  std::string_view how_;
  Time last_;
};

struct PeerLink {
  LinkRate rate;
  /// Those of this replica's open fetches, to it and from it.
  double incoming_tokens = 0;
  double outgoing_tokens = 0;
  FailureStreak fetching;
  FailureStreak lending;
  PeerTraffic totals;

  PeerTraffic traffic() const {
    PeerTraffic all = totals;
    all.tokens_per_s = rate.tokens_per_s();
    all.fails_to_fetch = fetching.cause();
    all.fails_to_lend = lending.cause();
    return all;
  }
};

}  // namespace kvatlas::routing
