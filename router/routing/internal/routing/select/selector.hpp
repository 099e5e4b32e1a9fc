// Chooses a source for each request, and keeps what that takes: the load, the reservations and the recent history.
//
// The selection routes, the proxy and the simulator all use this one class. It does no I/O and reads no clock. Every
// method is thread-safe and holds one lock for a few microseconds; hashing and index lookups happen before it:
//
//   Prompt prompt = token_prompt(*pool, tokens, seed);
//   std::vector<Candidate> candidates = find_candidates(*pool, prompt);  // then clear `eligible` where needed
//   std::optional<Routed> routed = selector.route(prompt, candidates, now);
#pragma once

#include <memory>
#include <stdexcept>

#include "routing/select/decision.hpp"
#include "routing/select/fetch.hpp"
#include "routing/select/prompt.hpp"

namespace kvatlas {

namespace routing {
class SelectorState;
}
class TrafficTrace;

struct SelectorOptions {
  PolicyKind policy = PolicyKind::standard;
  /// Breaks ties. Replicas must differ in it.
  std::uint64_t seed = 0;
  /// A reservation by id ends by itself this long after it was made or its prefill completed.
  Duration reservation_ttl = std::chrono::minutes(5);
  /// How many reservations by id may be held.
  std::size_t max_reservations = 1'000'000;
  /// How long after its first token a prompt counts as cached at a source whose events should show it by then.
  Duration provisional_ttl = std::chrono::seconds(2);
  /// The same at a source whose events are missing, or have not been showing its prompts.
  Duration history_ttl = std::chrono::minutes(10);
  /// The least recently routed prompts are forgotten beyond this.
  std::size_t max_history_bytes = std::size_t{64} << 20;
  /// A replica's load is dropped when its report is this old.
  Duration replica_ttl = std::chrono::seconds(3);
  /// Gets every reserved request when it ends, if it is set.
  std::shared_ptr<TrafficTrace> trace;

  // These two apply to requests that have a Patience.
  /// Under the default policy, hold cold turns back while the caches are overcommitted.
  bool holds_for_caches = true;
  /// No source gets more unfinished requests than this, from all replicas together. 0 stands for no cap.
  std::uint64_t max_worker_requests = 0;
};

/// Where a request stands that is able to wait. A RequestQueue supplies it.
struct Patience {
  Duration waited{};
  /// The same as a share of the time that it may wait.
  double used = 0;
  /// Requests ahead of it wait for room in the caches, or for any kind of room.
  bool is_behind_cold_turns = false;
  bool is_behind_others = false;

  /// Then only the operator's cap may still hold it.
  bool is_spent() const { return used >= 1; }
};

struct SelectOptions {
  bool explain = false;
  /// Shown with the recent decisions.
  std::string_view request_id;
  /// Without it, the request is never held.
  std::optional<Patience> patience;
  /// Whether the winner may be ordered to fetch a prefix from a peer. select() never orders that.
  bool may_fetch = true;
  /// The request is only the prefill of one that another worker decodes.
  bool only_prefills = false;
  /// How many runners-up the decision is to name. Only route() does so.
  std::size_t runners_up = 0;
};

/// What an engine's reply said of its request.
struct Usage {
  std::optional<std::uint32_t> prompt_tokens;
  std::optional<std::uint32_t> cached_tokens;
  std::optional<std::uint32_t> output_tokens;
};

/// A source that held more of a prompt than the one that was chosen.
struct PassedOver {
  SourceKey source;
  /// A literal: the candidate's `ruled_out_because`, or if it was eligible, busy, cache_space or rotation.
  std::string_view because;
  /// The hit that it would have given, and its load at the time.
  std::uint32_t cached_tokens = 0;
  Load load;
};

/// The longest prefix of a prompt that some source held or had been sent.
struct KnownPrefix {
  std::uint32_t blocks = 0;
  /// Its prefix_digest(), which is not keyed and must not leave the process as it is.
  std::uint64_t digest = 0;
};

/// How much of one request's prompt was cached, and why the rest was not.
struct HitReport {
  /// The request's share of the totals.
  Traffic traffic;
  /// Set if another source held some of the missed tokens.
  std::optional<PassedOver> passed_over;
  /// Set if some of the missed tokens had been seen before.
  std::optional<KnownPrefix> known_prefix;
};

/// Holds one request's load on its source until it ends or is destroyed. Calls after the end do nothing. One thread at
/// a time may use it, and it may outlive the selector.
class Reservation {
 public:
  Reservation() = default;
  Reservation(Reservation&& other) noexcept = default;
  Reservation& operator=(Reservation&& other) noexcept;
  /// As finish(), for a request that was given up: nothing is learnt from its timing.
  ~Reservation();

  /// The first token came. Only the first call counts. Do not call it for a reply that is not streamed.
  void prefill_complete(Time now);
  /// Another worker computes the prompt, so it adds no prefill load here, and that worker's reservation counts its hit.
  void prefill_elsewhere();
  /// The reply is complete.
  HitReport finish(Time now, const Usage& usage = {});
  /// The source never served it (no connection, or an error status), so it leaves no history and is not counted.
  void cancel();

 private:
  friend class Selector;
  Reservation(std::shared_ptr<routing::SelectorState> state, std::uint64_t number)
      : state_(std::move(state)), number_(number) {}

  std::shared_ptr<routing::SelectorState> state_;
  std::uint64_t number_ = 0;
};

struct Routed {
  Decision decision;
  Reservation reservation;
  /// Null unless the winner has been ordered to fetch.
  std::shared_ptr<Fetch> fetch;
};

/// The id of a new reservation is in use.
class DuplicateReservation : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// SelectorOptions::max_reservations are held.
class TooManyReservations : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

class Selector {
 public:
  explicit Selector(const SelectorOptions& options = {});

  PolicyKind policy() const;

  // Each of the three ways to choose returns nothing if no candidate is eligible. The candidates are of one pool, in
  // the order of their ids. If the decision is a hold, nothing has been reserved.

  /// Only chooses: it adds no load and no history.
  std::optional<Decision> select(const Prompt& prompt, std::span<const Candidate> candidates, Time now,
                                 const SelectOptions& options = {});

  /// Chooses, and in the same step adds the request to the winner's load and history.
  std::optional<Routed> route(const Prompt& prompt, std::span<const Candidate> candidates, Time now,
                              const SelectOptions& options = {});

  /// As route(), but the reservation is kept here under `id`. Throws DuplicateReservation or TooManyReservations.
  std::optional<Decision> reserve(std::string_view id, const Prompt& prompt, std::span<const Candidate> candidates,
                                  Time now, const SelectOptions& options = {});
  /// Both return false if there is no such reservation.
  bool prefill_complete(std::string_view id, Time now);
  bool free(std::string_view id, Time now, const Usage& usage = {});

  /// Takes a worker's reply to an order: see SyncOptions::on_fetch_reply.
  void take_fetch_reply(std::uint64_t id, const std::optional<FetchResult>& result, Time now);
  /// Orders one of the eligible candidates to fetch a prompt, with no request waiting for it. Null if one of them has
  /// as much of it as any peer could lend, or none can fetch it.
  std::shared_ptr<Fetch> copy(const Prompt& prompt, std::span<const Candidate> candidates, Time now);
  /// The last prompt of each conversation that a source has lately served, the most recent first.
  std::vector<std::vector<LocalHash>> conversations(SourceId source, Time now) const;
  /// The prefixes that the most conversations of a pool share, the hottest first.
  std::vector<std::vector<LocalHash>> hot_prefixes(const PoolName& pool) const;

  /// Call it about once a second. It ends abandoned reservations, drops old reports and samples the timeline.
  void tick(Time now);

  /// Forgets the load, history and statistics of every source but these. Call it when the catalog's version changes.
  void keep_only(std::span<const SourceId> sources);

  /// The sum over all replicas. It is zero for an unknown source.
  Load load(SourceId source) const;
  /// This replica's share at every source where it is not zero, to be reported to the others.
  std::vector<SourceLoad> own_loads() const;
  /// Replaces all that this other replica reported before. Reports of more than 1,024 replicas are ignored.
  void set_replica_loads(std::string_view replica, std::span<const SourceLoad> loads, Time now);

  SelectorStatistics statistics() const;
  std::map<PoolName, PoolPressure> pressures(Time now) const;
  /// The last 100, newest first.
  std::vector<RecentDecision> recent_decisions() const;
  /// One sample every 5 seconds for the last 30 minutes, oldest first.
  std::vector<TrafficSample> timeline() const;

 private:
  std::shared_ptr<routing::SelectorState> state_;
};

}  // namespace kvatlas
