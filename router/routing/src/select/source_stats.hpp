// What the selector has observed of each source and of each pool: load, speed, and how fast caches turn over.
// The policies read these figures. The selector's lock guards all of them.
#pragma once

#include <algorithm>
#include <memory>

#include "peer_link.hpp"
#include "routing/select/decision.hpp"
#include "routing/select/prompt.hpp"
#include "throughput_model.hpp"

namespace kvatlas::routing {

/// The mean of about the last hundred values.
class RunningMean {
 public:
  void add(double value) {
    count_ = std::min(count_ + 1, 100.0);
    mean_ += (value - mean_) / count_;
  }
  double value() const { return mean_; }
  bool empty() const { return count_ == 0; }

 private:
  double count_ = 0;
  double mean_ = 0;
};

/// Prefill tokens and the seconds that they took, as sums in which old requests count less.
struct PrefillEvidence {
  double tokens = 0;
  double seconds = 0;

  void fade(double kept) {
    tokens *= kept;
    seconds *= kept;
  }
};

/// One model and routing group.
struct PoolStats {
  /// Mixed into the history's keys, so that equal prompts of different pools do not match.
  std::uint64_t salt = 0;
  std::optional<SourceId> last_in_rotation;
  std::uint64_t routed_requests = 0;
  /// EarlyPrompts holds some of this pool's prompts.
  bool has_early_prompts = false;

  /// How many times the pool's whole cache capacity has been written. It serves as the clock for everything that is
  /// called recent here: such a sum shrinks by a factor of e with each turnover.
  double turnovers = 0;
  double recent_requests = 0;

  RunningMean prompt_tokens;
  RunningMean uncached_tokens;
  /// From the first token to the end of a reply.
  RunningMean decode_s;
  PrefillEvidence prefill;
  /// The best rate that a large prefill has lately reached, counting all its time. It is a lower bound on the true
  /// rate, and all there is to go by if replies are not streamed.
  double fastest_prefill_rate = 0;
  ThroughputModel throughput;
  LinkRate link_rate;

  /// Tokens a second; 0 until there is enough evidence.
  double prefill_rate() const;
  void bound_prefill_rate(double tokens, Duration took);
  /// Whether the pool has served enough requests that a source which starts now would be colder than the rest.
  bool at_work() const { return routed_requests >= 16; }
};

inline Load operator+(const Load& left, const Load& right) {
  return {left.requests + right.requests, left.prefill_tokens + right.prefill_tokens,
          left.decode_blocks + right.decode_blocks};
}

struct SourceStats {
  SourceId id{};
  SourceKey key;
  std::shared_ptr<PoolStats> pool;
  /// The source has left the fleet. Reservations and the history may still point here.
  bool gone = false;
  /// When it joined a pool that was already at work, or lost its cache there.
  std::optional<Time> joined;
  /// When it was last found to have lost its cache.
  std::optional<Time> emptied;
  std::uint64_t emptied_after_blocks = 0;
  /// When the index was last found to have forgotten or replaced all its blocks.
  std::optional<Time> reset;
  /// How well the index has agreed with the history lately: it rises when the index shows a prompt that the source was
  /// sent, and falls when it lacks one that cannot have been evicted.
  int agreement = 0;

  /// The load that this replica has sent, and the sum of what the other replicas report.
  Load own;
  Load replicas;
  Traffic traffic;
  PeerLink link;

  /// As of the last decision.
  SourceVitals vitals;
  Role role = Role::both;
  std::uint64_t reported_cache_tokens = 0;
  /// The most that the index has shown in one of its tiers since it began to evict.
  std::uint64_t fullest_tokens = 0;
  /// Grows with every event that stores a block.
  std::uint64_t announced_blocks = 0;
  /// All uncached tokens that this replica has sent there.
  std::uint64_t written_tokens = 0;
  /// What was written recently, by this replica's count and by the source's events.
  double recently_sent_tokens = 0;
  double recently_announced_tokens = 0;
  /// Its share of the pool's latest requests, where 1 is an even share.
  double request_share = 0;

  PrefillEvidence prefill;
  /// When the request now at the head of its prefill queue got there.
  Time head_since;

  /// The last decision in which it was a candidate, and its position and weight among the candidates there.
  std::uint64_t decision = 0;
  std::size_t position = 0;
  double weight = 1;

  /// The size of its largest tier; 0 if that is unknown.
  std::uint64_t capacity_tokens() const;
  /// The same, or else an estimate that may be too low.
  std::uint64_t known_cache_tokens() const { return std::max(capacity_tokens(), fullest_tokens); }
  /// Whether the index shows all that it holds.
  bool in_sync() const { return vitals.state == SyncState::exact && !vitals.silent; }
  /// Whether a prompt that it served at this time, and that the index lacks, has been evicted. If not, its events may
  /// just have failed to show the prompt.
  bool index_is_believed(Time served) const;
  void note_agreement(bool agreed);
  /// How much of its cache was written recently. The cache that scores lowest has free space, or the oldest blocks.
  double churn() const;
  /// How many times as long as the pool's average it takes for a prefill.
  double slowness() const;
  /// Tokens a second, as it announces them or else as its pool was timed; 0 if that is unknown.
  double prefill_rate() const {
    return vitals.rates.prefill_tokens_per_s > 0 ? vitals.rates.prefill_tokens_per_s : pool->prefill_rate();
  }
  /// The prefill tokens that it has yet to compute.
  double backlog_tokens(Time now) const;
};

/// Takes in the vitals of a pool's sources. `sources` are the candidates', in order.
void observe_vitals(std::span<const Candidate> candidates, std::span<SourceStats* const> sources, Time now);
/// Takes in that `winner`, one of `sources`, was sent a request.
void observe_dispatch(std::span<SourceStats* const> sources, SourceStats& winner, const Decision& decision, Time now);
/// Takes in how long a prefill took that has just ended.
void time_prefill(SourceStats& source, std::uint32_t prefill_tokens, Time sent, Time now);

}  // namespace kvatlas::routing
