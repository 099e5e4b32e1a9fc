// What the selector answers, and what it counts.
#pragma once

#include <kvatlas/events/source.hpp>
#include <kvatlas/indexer/index.hpp>

#include <map>

#include "base/time.hpp"

namespace kvatlas {

/// `standard` is the one named "default".
enum class PolicyKind : std::uint8_t { standard, round_robin, least_loaded, dynamo, lmetric };

std::string_view to_string(PolicyKind policy);
/// Throws std::invalid_argument, listing the names.
PolicyKind parse_policy(std::string_view name);
std::vector<std::string> policy_names();

/// The work that has been sent to a source and is not finished.
struct Load {
  std::uint64_t requests = 0;
  /// Uncached prompt tokens of the requests that have no first token yet.
  std::uint64_t prefill_tokens = 0;
  /// The distinct prompt blocks of the requests.
  std::uint64_t decode_blocks = 0;

  friend bool operator==(const Load&, const Load&) = default;
};

struct SourceLoad {
  SourceId source{};
  Load load;
};

/// One part of a cost. The name is a snake_case literal.
struct CostTerm {
  std::string_view name;
  double value = 0;
};

struct CandidateCost {
  /// Its position among the candidates.
  std::size_t candidate = 0;
  /// The lowest wins.
  double cost = 0;
  std::vector<CostTerm> terms;
  /// Before this request, with the other replicas' share.
  Load load;
  std::uint32_t cached_tokens = 0;
};

/// Why a request must wait at the router.
enum class Hold : std::uint8_t {
  none,
  /// It would evict conversations that are about to return.
  caches,
  /// The worker that holds its conversation is at the operator's cap, and no other has much room.
  own_worker_full,
  all_workers_full,
};

struct Decision {
  /// Unless this is `none`, nothing was chosen and the other fields are empty.
  Hold hold = Hold::none;
  /// The winner's position among the candidates.
  std::size_t candidate = 0;
  std::uint32_t prompt_tokens = 0;
  /// The hit that the engine is expected to report. It allows for the engine recomputing the last token's block.
  std::uint32_t cached_tokens = 0;
  /// The part of cached_tokens that comes from the history of routed prompts, and that no event has confirmed yet.
  std::uint32_t provisional_tokens = 0;
  /// The part of cached_tokens that the winner is ordered to fetch from a peer.
  std::uint32_t fetched_tokens = 0;
  /// prompt_tokens - cached_tokens
  std::uint32_t effective_prefill_tokens = 0;
  /// The largest expected hit at any eligible candidate.
  std::uint32_t best_cached_tokens = 0;
  /// Why it won, as a literal: only_candidate, longest_prefix, lighter_load, cache_space or rotation.
  std::string_view reason;
  /// Every eligible candidate, if the request asked for an explanation.
  std::vector<CandidateCost> costs;
  /// The positions of the next best candidates, the best first, if the request asked for them.
  std::vector<std::size_t> runners_up;
};

enum class MissCause : std::uint8_t { never_seen, evicted, passed_over, tokens_unavailable, out_of_sync };
inline constexpr std::size_t miss_cause_count = 5;
std::string_view to_string(MissCause cause);

/// Running totals of reserved requests, each counted when it ends. The cached and the missed tokens add up to the
/// prompt tokens.
struct Traffic {
  std::uint64_t requests = 0;
  /// Those routed without tokens.
  std::uint64_t text_requests = 0;
  std::uint64_t prompt_tokens = 0;
  /// As the engine reported them, or else as predicted.
  std::uint64_t cached_tokens = 0;
  /// The part of cached_tokens that is only predicted.
  std::uint64_t unreported_cached_tokens = 0;
  std::array<std::uint64_t, miss_cause_count> missed_tokens{};

  /// Requests with tokens whose engine reported its hit, and those of them where it was just as predicted.
  std::uint64_t compared_requests = 0;
  std::uint64_t exact_predictions = 0;
  /// By how much the other predictions were too high, and too low.
  std::uint64_t overpredicted_tokens = 0;
  std::uint64_t underpredicted_tokens = 0;

  Traffic& operator+=(const Traffic& other);
  /// Both are 0 while there is nothing to divide by.
  double hit_rate() const;
  double accuracy() const;
  /// Whether so many of the hits are only predicted that the hit rate must not be shown as a measurement.
  bool hit_rate_is_predicted() const { return unreported_cached_tokens > cached_tokens / 10; }
};

/// Running totals of the fetches that this replica has ordered at one source, or from it.
struct PeerTraffic {
  /// By FetchOutcome.
  std::array<std::uint64_t, fetch_outcome_names.size()> fetches{};
  /// Orders to which no result came.
  std::uint64_t unanswered = 0;
  std::uint64_t fetched_tokens = 0;
  std::uint64_t lent_tokens = 0;
  /// The rate of its latest fetches, in either direction; 0 if none has been timed.
  double tokens_per_s = 0;
  /// How the last of several failures in a row ended, as a literal, in each direction. Empty if the last one succeeded.
  std::string_view fails_to_fetch;
  std::string_view fails_to_lend;
};

struct SourceTraffic {
  SourceId source{};
  SourceKey key;
  Traffic traffic;
  PeerTraffic peers;
};

struct RecentDecision {
  Time time;
  std::string request_id;
  SourceKey source;
  bool text_only = false;
  /// Without its costs.
  Decision decision;
  /// The winner's, before this request.
  Load load;
  /// The engine's own figure, once it is known.
  std::optional<std::uint32_t> reported_cached_tokens;
};

struct PoolName {
  std::string model;
  std::string routing_group;

  friend auto operator<=>(const PoolName&, const PoolName&) = default;
};

/// How a pool's traffic compares with what its workers can serve. What is not known yet is 0.
struct PoolPressure {
  bool is_overcommitted = false;
  /// The share of their time that the workers spend on prefill, and the share at which they serve the most turns.
  double prefill_share = 0;
  double best_prefill_share = 0;
  /// The share of that prefill which recomputes evicted conversations.
  double recomputed_share = 0;
  double mean_pause_s = 0;
  std::uint64_t cache_tokens = 0;
  /// The workers that the requests which are being sent need, and what each waiting request adds to that.
  double workers_for_traffic = 0;
  double workers_for_a_waiting_request = 0;
};

struct SelectorStatistics {
  Traffic total;
  /// These keep the share of sources that have left.
  std::map<std::string, Traffic> models;
  std::vector<SourceTraffic> sources;
  /// Those held now, whether by id or through a Reservation.
  std::uint64_t reservations = 0;
  std::uint64_t expired_reservations = 0;
  std::uint64_t history_bytes = 0;
};

/// The total as of one moment.
struct TrafficSample {
  Time time;
  Traffic total;
};

}  // namespace kvatlas
