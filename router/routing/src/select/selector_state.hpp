// The selector's state: statistics for each source, and a reservation for each unfinished request.
// The Selector reads and changes it under `mutex`.
// A reservation is known by the number of the decision that made it, and also by an id if a gateway holds it.
#pragma once

#include <mutex>
#include <random>

#include "early_prompts.hpp"
#include "events/flat_map.hpp"
#include "misses.hpp"
#include "open_fetches.hpp"
#include "prompt_reports.hpp"
#include "shortlist.hpp"
#include "traffic_stats.hpp"

namespace kvatlas::routing {

enum class Ending : std::uint8_t { finished, given_up, cancelled };

class SelectorState {
 public:
  explicit SelectorState(const SelectorOptions& options);

  std::mutex mutex;

  const SelectorOptions& options() const { return options_; }

  /// For a Shortlist. It needs no lock.
  std::uint64_t next_seed() { return mix(options_.seed + samples_.fetch_add(1, std::memory_order_relaxed)); }

  /// It may change the list. The decision's position is one in the list, as are those of the booking.
  std::optional<Decision> choose(const Prompt& prompt, Shortlist& list, Time now, const SelectOptions& options);
  struct Booking {
    std::uint64_t number;
    PromptReporter reporter;
    OrderToSend order;

    /// Tells the winner what it needs to know. Call it after releasing the lock.
    void announce(const Decision& decision, const Prompt& prompt, std::span<const Candidate> candidates) const {
      order.send(prompt, candidates);
      reporter.sent(candidates[decision.candidate], prompt);
    }
  };
  /// Starts the request that choose() has just decided on.
  Booking book(const Decision& decision, std::string trace_ids);
  /// See Selector::copy().
  OrderToSend book_copy(const Prompt& prompt, std::span<const Candidate> candidates, Time now);

  void prefill_elsewhere(std::uint64_t number);
  void prefill_complete(std::uint64_t number, Time now);
  /// Without `now`, the time of the last decision is used.
  HitReport end(std::uint64_t number, Ending ending, std::optional<Time> now, const Usage& usage);

  /// Throws if a reservation with this id could not be kept.
  void check_new_id(std::string_view id) const;
  void keep(std::string_view id, std::uint64_t number, Time now);
  /// Both return the number of the reservation with this id. renew() puts off its expiry, and release() frees the id.
  std::optional<std::uint64_t> renew(std::string_view id, Time now);
  std::optional<std::uint64_t> release(std::string_view id);

  /// Ends abandoned reservations and drops old reports.
  void expire(Time now);

 private:
  friend class kvatlas::Selector;

  struct OpenReservation {
    std::shared_ptr<SourceStats> source;
    History::Node* last_node;
    MissEvidence evidence;
    /// These differ by its wait in the queue.
    Time arrived;
    Time started;
    std::optional<Time> first_token;
    std::uint32_t prefill_tokens;
    std::uint32_t prompt_tokens;
    Turn turn;
    /// Its time to the first token says nothing of its worker's speed: it waits for a fetch, or for the requests of
    /// other replicas.
    bool is_untimed;
    /// In a pool with roles, one turn is two requests, and the throughput model takes neither.
    bool is_whole_turn;
    bool is_prefilled_elsewhere = false;
    std::string trace_ids;
    PromptReporter reporter;
  };
  struct NamedReservation {
    std::string id;
    std::uint64_t number;
    Time deadline;
  };
  struct ReplicaLoads {
    Time time;
    std::vector<SourceLoad> loads;
  };

  SourceStats& stats_of(const Candidate& candidate, Time now);
  /// Adds to a sample the sources that were sent the most of the prompt.
  void add_recent_holders(Shortlist& list);
  /// Fills input_ with what the index and the loads say.
  void gather(const Prompt& prompt, std::span<const Candidate> candidates, Time now);
  OrderToSend book_fetch(std::size_t position);
  static void learn_from_reply(const OpenReservation& request, const Usage& usage, Time now);
  void count_report(const ReplicaLoads& report, bool add);
  void count_new_work(const ReplicaLoads& before, std::span<const SourceLoad> loads, Time now);
  Load replica_load(SourceId source) const;

  const SelectorOptions options_;
  std::atomic<std::uint64_t> samples_{0};
  std::mt19937_64 random_;
  History history_;
  EarlyPrompts early_prompts_;
  TrafficStats traffic_;
  OpenFetches fetches_;

  FlatMap<SourceId, std::shared_ptr<SourceStats>> sources_;
  std::map<PoolName, std::weak_ptr<PoolStats>> pools_;

  /// The count of decisions, and the input of the last one. Its vectors are reused, so a decision allocates nothing.
  std::uint64_t decisions_ = 0;
  DecisionInput input_;
  Time arrived_;
  Turn turn_;
  std::vector<SourceStats*> input_sources_;

  /// By the number of their decision.
  std::unordered_map<std::uint64_t, OpenReservation> open_;
  /// In the order of their deadlines.
  std::list<NamedReservation> named_;
  std::unordered_map<std::string_view, std::list<NamedReservation>::iterator> named_by_id_;
  std::uint64_t expired_ = 0;

  std::map<std::string, ReplicaLoads, std::less<>> reports_;
  std::unordered_map<SourceId, Load> replica_loads_;
};

}  // namespace kvatlas::routing
