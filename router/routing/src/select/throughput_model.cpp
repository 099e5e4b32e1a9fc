#include "throughput_model.hpp"

#include <algorithm>
#include <cmath>

namespace kvatlas::routing {
namespace {

constexpr double shortest_pause_s = 0.01;
constexpr double pause_growth = 1.5;

/// The shape of the traffic is averaged over about this many turns, and the share of recomputing over a quarter of
/// them.
constexpr double memory_turns = 1024;

/// Holding pays if at least this share of all prefill recomputes evicted conversations, and if at its best the pool
/// serves this many times the turns that it would with no hits on them.
constexpr double least_recomputed_share = 0.02;
constexpr double least_gain = 1.2;

/// Throughput is nearly flat around its best, and then falls off a cliff. Giving up this much keeps a pool further
/// away.
constexpr double safety_margin = 0.05;
/// Work comes in bursts, so no pool can keep this busy for long.
constexpr double max_prefill_share = 0.95;
/// The prefill share is averaged over the time that it takes to overwrite this part of the caches.
constexpr double window_turnovers = 1.0 / 3;
/// A turn near its deadline may use this much of the time that the best share leaves. Otherwise turns would be sent in
/// waves, as their deadlines pass.
constexpr double urgent_slack = 0.6;
/// Running requests may take this much of the space that the best regime leaves to idle conversations.
constexpr double running_slack = 1.0 / 3;

double pause_of_bucket(std::size_t bucket) { return shortest_pause_s * std::pow(pause_growth, bucket); }

}  // namespace

double ThroughputModel::Rate::at(Time now, double window_s) const {
  return rate_ * std::exp(-std::max(to_seconds(now - as_of_), 0.0) / window_s);
}

void ThroughputModel::Rate::add(double amount, Time now, double window_s) {
  rate_ = std::max(at(now, window_s) + amount / window_s, 0.0);
  as_of_ = std::max(as_of_, now);
}

void ThroughputModel::add_turn(const Turn& turn, double prefill_tokens, Time now) {
  ++unreviewed_turns_;
  own_turns_.add(1, now, window_s_);
  own_work_.add(prefill_tokens, now, window_s_);
  count_shape(turn, 1, now);
}

void ThroughputModel::withdraw_turn(const Turn& turn, double prefill_tokens, Time sent, Time now) {
  const double weight = -std::exp(-to_seconds(now - sent) / window_s_);
  own_turns_.add(weight, now, window_s_);
  own_work_.add(weight * prefill_tokens, now, window_s_);
  count_shape(turn, weight, now);
}

void ThroughputModel::count_shape(const Turn& turn, double weight, Time now) {
  const auto add = [weight](double& sum, double amount) { sum = std::max(sum + weight * amount, 0.0); };
  add(turns_, 1);
  add(fresh_, turn.fresh);
  add(prefilled_, turn.uncached);
  add(recomputed_, turn.uncached - turn.fresh);
  if (turn.returning == 0) return;
  // A replica that gets one request in three sees only every third turn of a conversation.
  const double pause_s = std::max(turn.pause_s * own_share_of_work(now), shortest_pause_s);
  const auto bucket =
      static_cast<std::size_t>(std::lround(std::log(pause_s / shortest_pause_s) / std::log(pause_growth)));
  add(returning_by_pause_.at(std::min(bucket, pause_buckets - 1)), turn.returning);
  add(returning_, turn.returning);
  add(returning_token_s_, turn.returning * pause_s);
}

void ThroughputModel::add_other_replicas_work(double prefill_tokens, Time now) {
  others_work_.add(prefill_tokens, now, window_s_);
}

void ThroughputModel::add_reply(double turn_tokens, double surprise_tokens, Duration took, Time now) {
  running_token_s_ += turn_tokens * to_seconds(took) * (1 - std::min(prefill_share(now), max_prefill_share));
  prefilled_ += surprise_tokens;
  recomputed_ += surprise_tokens;
}

double ThroughputModel::prefill_share(Time now) const {
  if (resources_.prefill_rate == 0) return 0;
  return (own_work_.at(now, window_s_) + others_work_.at(now, window_s_)) / resources_.prefill_rate;
}

double ThroughputModel::own_share_of_work(Time now) const {
  const double own = own_work_.at(now, window_s_);
  return own > 0 ? own / (own + others_work_.at(now, window_s_)) : 1;
}

bool ThroughputModel::lacks_room_for(double prefill_tokens, double running_tokens, double urgency, Time now) {
  if (!holding_pays_) return false;
  const double limit = std::lerp(best_.prefill_share, 1.0, urgent_slack * urgency);
  // Counting half of the new work centres the share on its limit. However large it is, an idle pool has room for it.
  const double added = std::min(prefill_tokens / window_s_ / resources_.prefill_rate, limit) / 2;
  // Replies that pile up show at once what the averaged share shows only later.
  const bool is_crowded = running_tokens > std::lerp(best_.running_tokens, resources_.cache_tokens, running_slack);
  if (!is_crowded && prefill_share(now) + added <= limit) return false;
  last_lacked_room_ = now;
  return true;
}

// With a prefill share of u, turns take 1 / (1 - u) times as long to run. By Little's law, the caches are full when
//   turns a second × (idle + running / (1 - u)) = capacity,  where  turns a second = u × rate / prefill_tokens.
// That is a quadratic equation in u.
ThroughputModel::Regime ThroughputModel::regime_for(double prefill_tokens, double idle_token_s) const {
  const double prefill_s = std::max(prefill_tokens, 1.0) / resources_.prefill_rate;
  double share = max_prefill_share;
  if (resources_.cache_tokens > 0) {
    const double room = resources_.cache_tokens * prefill_s;
    const double sum = idle_token_s + running_token_s_ / turns_ + room;
    share = std::min(share, 2 * room / (sum + std::sqrt(std::max(sum * sum - 4 * idle_token_s * room, 0.0))));
  }
  const double turns_per_s = share / prefill_s;
  return {turns_per_s, share, turns_per_s * running_token_s_ / turns_ / (1 - share)};
}

ThroughputModel::Regime ThroughputModel::best_regime() const {
  std::array<Regime, pause_buckets> regimes;
  double missing = fresh_ + returning_;
  double hit_token_s = 0;
  for (std::size_t bucket = 0; bucket < pause_buckets; ++bucket) {
    // Tokens that return in time are idle for their pause. The others are idle for the whole retention time, and so are
    // those that never return, of which there are as many as fresh ones.
    const double pause_s = pause_of_bucket(bucket);
    missing = std::max(missing - returning_by_pause_.at(bucket), fresh_);
    hit_token_s += returning_by_pause_.at(bucket) * pause_s;
    regimes.at(bucket) =
        regime_for(missing / turns_, (hit_token_s + missing * pause_s * std::sqrt(pause_growth)) / turns_);
  }
  Regime best = std::ranges::max(regimes, {}, &Regime::turns_per_s);
  const double good_enough = best.turns_per_s * (1 - safety_margin);
  for (const Regime& regime : regimes) {
    if (regime.turns_per_s >= good_enough && regime.prefill_share < best.prefill_share) best = regime;
  }
  return best;
}

void ThroughputModel::review(const Resources& resources) {
  resources_ = resources;
  holding_pays_ = false;
  if (resources.prefill_rate > 0) {
    const double turn_tokens = (fresh_ + returning_) / turns_;
    const double least_tokens = std::max(2 * turn_tokens, 1.0) * resources.workers;
    window_s_ = std::max(resources.cache_tokens * window_turnovers, least_tokens) / resources.prefill_rate;
    best_ = best_regime();
    const double turns_per_s_without_hits = resources.prefill_rate / turn_tokens;
    holding_pays_ = resources.cache_tokens > 0 && recomputed_ > least_recomputed_share * prefilled_ &&
                    best_.turns_per_s >= least_gain * turns_per_s_without_hits;
  }

  const double kept = 1 - unreviewed_turns_ / memory_turns;
  for (double* sum : {&turns_, &fresh_, &returning_, &returning_token_s_, &running_token_s_}) *sum *= kept;
  for (double& tokens : returning_by_pause_) tokens *= kept;
  for (double* sum : {&prefilled_, &recomputed_}) *sum *= std::pow(kept, 4);
  unreviewed_turns_ = 0;
}

PoolPressure ThroughputModel::pressure(Time now) const {
  PoolPressure pressure{.is_overcommitted = last_lacked_room_ && to_seconds(now - *last_lacked_room_) < window_s_,
                        .prefill_share = prefill_share(now),
                        .best_prefill_share = best_.prefill_share,
                        .recomputed_share = recomputed_share(),
                        .mean_pause_s = returning_ > 0 ? returning_token_s_ / returning_ : 0,
                        .cache_tokens = static_cast<std::uint64_t>(resources_.cache_tokens)};
  if (best_.turns_per_s == 0) return pressure;
  // The other replicas are taken to have turns and waiting requests in proportion to their work.
  const double workers_for_a_turn_per_s = resources_.workers / best_.turns_per_s / own_share_of_work(now);
  pressure.workers_for_traffic = own_turns_.at(now, window_s_) * workers_for_a_turn_per_s;
  // A conversation that did not have to wait would bring a turn after each pause and reply.
  const double reply_s = running_token_s_ / std::max(fresh_ + returning_, 1.0) / (1 - best_.prefill_share);
  if (const double cycle_s = pressure.mean_pause_s + reply_s; cycle_s > 0) {
    pressure.workers_for_a_waiting_request = workers_for_a_turn_per_s / cycle_s;
  }
  return pressure;
}

}  // namespace kvatlas::routing
