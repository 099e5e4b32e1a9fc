// The selector's state: an account for each source, and a ticket for each unfinished request.
// Callers hold `mutex` around every call.
#pragma once

#include <mutex>
#include <random>

#include "misses.hpp"
#include "scoreboard.hpp"

namespace kvatlas::routing {

enum class Ending : std::uint8_t { finished, given_up, cancelled };

class Ledger {
 public:
  explicit Ledger(const SelectorOptions& options);

  std::mutex mutex;

  const SelectorOptions& options() const { return options_; }
  Scoreboard& scoreboard() { return scoreboard_; }

  std::optional<Decision> choose(const Prompt& prompt, std::span<const Candidate> candidates, Time now,
                                 const SelectOptions& options);
  /// Starts the request that choose() has just decided on, and returns its ticket.
  std::uint64_t book(const Decision& decision, std::vector<std::uint64_t> trace_hashes);
  void prefill_complete(std::uint64_t ticket, Time now);
  /// Without a time, it ends at that of the last decision.
  void end(std::uint64_t ticket, Ending ending, std::optional<Time> now, const Usage& usage);

  /// Throws if a reservation with this id could not be kept.
  void check_new_id(std::string_view id) const;
  void keep(std::string_view id, std::uint64_t ticket, Time now);
  /// The ticket of a kept reservation. The first gives it more time, and the second lets go of it.
  std::optional<std::uint64_t> renew(std::string_view id, Time now);
  std::optional<std::uint64_t> release(std::string_view id);

  /// Ends abandoned reservations and drops old reports.
  void expire(Time now);
  void keep_only(std::span<const SourceId> sources);
  void set_replica_loads(std::string_view replica, std::span<const SourceLoad> loads, Time now);

  Load own_load(SourceId source) const;
  Load load(SourceId source) const { return own_load(source) + replica_load(source); }
  std::vector<SourceLoad> own_loads() const;
  SelectorStatistics statistics() const;

 private:
  struct Ticket {
    std::shared_ptr<Account> account;
    History::Node* last_node;
    MissEvidence evidence;
    Time started;
    std::optional<Time> first_token;
    std::uint32_t prefill_tokens;
    std::uint32_t prompt_tokens;
    std::vector<std::uint64_t> trace_hashes;
  };
  struct Kept {
    std::string id;
    std::uint64_t ticket;
    Time deadline;
  };
  struct Report {
    Time time;
    std::vector<SourceLoad> loads;
  };

  Account& account_of(const Candidate& candidate, Time now);
  void count_report(const Report& report, bool add);
  Load replica_load(SourceId source) const;

  const SelectorOptions options_;
  std::mt19937_64 random_;
  History history_;
  Scoreboard scoreboard_;

  std::unordered_map<SourceId, std::shared_ptr<Account>> accounts_;
  std::map<std::pair<std::string, std::string>, std::weak_ptr<PoolAccount>> pools_;

  /// Of the last decision. They keep their memory for the next.
  std::uint64_t decisions_ = 0;
  Survey survey_;
  std::vector<Account*> surveyed_;

  /// By the number of their decision.
  std::unordered_map<std::uint64_t, Ticket> tickets_;
  /// In the order of their deadlines.
  std::list<Kept> kept_;
  std::unordered_map<std::string_view, std::list<Kept>::iterator> kept_by_id_;
  std::uint64_t expired_ = 0;

  std::map<std::string, Report, std::less<>> reports_;
  std::unordered_map<SourceId, Load> replica_loads_;
};

}  // namespace kvatlas::routing
