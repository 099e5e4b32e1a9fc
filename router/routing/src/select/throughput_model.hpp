// Learns how many turns a pool can serve, and how busy its workers should be to serve that many.
//
// A pool that keeps idle conversations for longer recomputes fewer of them, but has room for fewer. Given the pauses
// between turns, each such *retention time* implies how many tokens a turn must prefill, and for how many token-seconds
// it occupies the caches. Together with the size of the caches and the prefill rate, that gives a throughput. The model
// finds the best retention time, and the share of their time that the workers then spend on prefill. Beyond that share,
// more work only evicts conversations that are about to return. docs/queue.md has the formulas.
//
// It has no constant in seconds or tokens: every scale comes from the traffic. The selector's lock guards it.
#pragma once

#include <array>

#include "routing/select/decision.hpp"

namespace kvatlas::routing {

/// What one request asks of the caches, in tokens. A prefix that many conversations share is left out.
struct Turn {
  /// Those that an earlier turn of its conversation had, and how long ago that turn ended.
  double returning = 0;
  double pause_s = 0;
  /// Those that nobody has seen.
  double fresh = 0;
  /// Those that no worker holds. They are the fresh ones, and the returning ones that were evicted.
  double uncached = 0;
  /// The part of its conversation that some worker still holds.
  double cached = 0;
};

/// A pool's workers in service, taken together.
struct Resources {
  double workers = 0;
  /// 0 if it is unknown.
  double cache_tokens = 0;
  /// Tokens a second; 0 if it is unknown.
  double prefill_rate = 0;
};

class ThroughputModel {
 public:
  /// This replica has sent a turn, for which its worker is expected to compute `prefill_tokens`.
  void add_turn(const Turn& turn, double prefill_tokens, Time now);
  /// Takes back a turn that its worker never served, so that refused requests cannot hold others up.
  void withdraw_turn(const Turn& turn, double prefill_tokens, Time sent, Time now);
  void add_other_replicas_work(double prefill_tokens, Time now);
  /// A turn of this size has ended after decoding for so long. Its worker computed `surprise_tokens` more than
  /// expected.
  void add_reply(double turn_tokens, double surprise_tokens, Duration took, Time now);

  /// Whether so many turns have been added that review() should be called.
  bool is_due() const { return unreviewed_turns_ >= turns_between_reviews; }
  void review(const Resources& resources);

  /// Whether a turn that brings a conversation into the caches had better wait. `running_tokens` are those of the
  /// pool's unfinished requests, and `urgency` grows from 0 to 1 with the turn's wait.
  bool lacks_room_for(double prefill_tokens, double running_tokens, double urgency, Time now);
  /// Conversations are being evicted before they return, and the pool serves many more turns with their hits.
  bool holding_pays() const { return holding_pays_; }
  double usual_fresh_tokens() const { return turns_ > 0 ? fresh_ / turns_ : 0; }

  /// The share of the latest prefill that recomputed evicted conversations.
  double recomputed_share() const { return prefilled_ > 0 ? recomputed_ / prefilled_ : 0; }
  PoolPressure pressure(Time now) const;

 private:
  static constexpr int turns_between_reviews = 16;
  /// The pauses are kept in buckets whose bounds grow by half, from 10 ms to about 20 hours.
  static constexpr std::size_t pause_buckets = 40;

  /// An amount for each second, in which the past fades over a window of time.
  class Rate {
   public:
    double at(Time now, double window_s) const;
    void add(double amount, Time now, double window_s);

   private:
    double rate_ = 0;
    Time as_of_;
  };

  /// The steady state of a pool at one retention time.
  struct Regime {
    double turns_per_s = 0;
    double prefill_share = 0;
    double running_tokens = 0;
  };

  void count_shape(const Turn& turn, double weight, Time now);
  double prefill_share(Time now) const;
  double own_share_of_work(Time now) const;
  Regime regime_for(double prefill_tokens, double idle_token_s) const;
  Regime best_regime() const;

  // Sums over the latest turns, in which older ones count less.
  double turns_ = 0;
  double fresh_ = 0;
  std::array<double, pause_buckets> returning_by_pause_{};
  double returning_ = 0;
  double returning_token_s_ = 0;
  /// The token-seconds for which the turns would have run on workers that were otherwise idle.
  double running_token_s_ = 0;
  // These two fade faster, so that the queue starts soon after the caches overflow.
  double prefilled_ = 0;
  double recomputed_ = 0;
  int unreviewed_turns_ = 0;

  Rate own_turns_;
  Rate own_work_;
  Rate others_work_;

  // As of the last review.
  Resources resources_;
  double window_s_ = 1;
  Regime best_;
  bool holding_pays_ = false;
  std::optional<Time> last_lacked_room_;
};

}  // namespace kvatlas::routing
