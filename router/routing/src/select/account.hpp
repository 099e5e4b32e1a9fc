// What the selector has observed of each source and of each pool. Its lock guards all of it.
#pragma once

#include <algorithm>
#include <memory>

#include "routing/select/decision.hpp"
#include "routing/select/prompt.hpp"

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

/// Prefill work and the time that it took. Old evidence fades.
struct PrefillEvidence {
  double tokens = 0;
  double seconds = 0;

  void fade(double kept) {
    tokens *= kept;
    seconds *= kept;
  }
};

/// One model and routing group.
struct PoolAccount {
  /// Keeps its prompts apart from other pools' in the history.
  std::uint64_t salt = 0;
  std::optional<SourceId> last_in_rotation;
  std::uint64_t routed_requests = 0;

  /// How often the pool's caches have been written over. What is "recent" fades by e with each time.
  double turnovers = 0;
  double recent_requests = 0;

  RunningMean prompt_tokens;
  RunningMean uncached_tokens;
  /// From the first token to the end of a reply.
  RunningMean decode_s;
  PrefillEvidence prefill;

  /// Tokens a second; 0 until there is enough evidence.
  double prefill_rate() const;
  /// Whether a source that starts now is a newcomer.
  bool at_work() const { return routed_requests >= 16; }
};

inline Load operator+(const Load& left, const Load& right) {
  return {left.requests + right.requests, left.prefill_tokens + right.prefill_tokens,
          left.decode_blocks + right.decode_blocks};
}

struct Account {
  SourceId id{};
  SourceKey key;
  std::shared_ptr<PoolAccount> pool;
  /// It has left. Reservations and the history may still point here.
  bool gone = false;
  /// When it joined a pool that was already at work, or lost its cache there.
  std::optional<Time> joined;
  /// When it was last found to have lost its cache.
  std::optional<Time> emptied;
  std::uint64_t emptied_after_blocks = 0;

  Load own;
  Load replicas;
  Traffic traffic;

  /// As of the last decision.
  SourceVitals vitals;
  /// Grows with every event that stores a block.
  std::uint64_t announced_blocks = 0;
  /// All uncached tokens that this replica has sent there.
  std::uint64_t written_tokens = 0;
  /// What was written recently, by this replica's count and by the source's events.
  double recently_sent_tokens = 0;
  double recently_announced_tokens = 0;
  /// Its part of the pool's last few rounds of requests, where 1 is an even part.
  double request_share = 0;

  PrefillEvidence prefill;
  /// When the request now at the head of its prefill queue got there.
  Time head_since;

  /// Where it stands among the candidates of the decision with this number.
  std::uint64_t decision = 0;
  std::size_t position = 0;

  /// The size of its largest tier; 0 if that is unknown.
  std::uint64_t capacity_tokens() const;
  /// Whether the index shows all that it holds.
  bool in_sync() const { return vitals.state == SyncState::exact && !vitals.silent; }
  /// How much of its cache was written recently. The cache that scores lowest has free space, or the oldest blocks.
  double churn() const;
  /// Its time for a prefill over the pool's mean time.
  double slowness() const;
  /// The prefill tokens that it has yet to compute.
  double backlog_tokens(Time now) const;
};

/// Takes in the vitals of a pool's sources. `accounts` are the candidates', in order.
void observe_vitals(std::span<const Candidate> candidates, std::span<Account* const> accounts, Time now);
/// Takes in that `winner`, one of `accounts`, was sent a request.
void observe_dispatch(std::span<Account* const> accounts, Account& winner, const Decision& decision, Time now);
void observe_first_token(Account& account, std::uint32_t prefill_tokens, Time sent, Time now);

}  // namespace kvatlas::routing
