// All that a policy knows at one decision: the index's matches joined with the history and the load.
#pragma once

#include "history.hpp"
#include "routing/select/selector.hpp"

namespace kvatlas::routing {

/// The best way for a candidate to get more of the prompt from a peer.
struct FetchOffer {
  /// Positions among the candidates. The spare is asked for what the lender does not supply.
  std::size_t lender = 0;
  std::optional<std::size_t> spare;
  /// The hit after the fetch, and how many tokens that adds.
  std::uint32_t hit = 0;
  std::uint32_t tokens = 0;
  /// The expected time, as a number of tokens that could be computed meanwhile.
  double cost = 0;
  Duration timeout{};
  /// The link has not been timed, or not lately. Such a fetch is worth trying, but not worth moving a request for.
  bool is_trial = false;
};

/// One candidate, with its load and with what the history adds to its match.
struct CandidateState {
  const Candidate* match = nullptr;
  SourceStats* source = nullptr;
  Load load;
  /// The prefix that it should hold, by the index or by the history: device <= host <= disk.
  std::uint32_t device_tokens = 0;
  std::uint32_t host_tokens = 0;
  std::uint32_t disk_tokens = 0;
  /// The prefix that its unfinished requests share with this one.
  std::uint32_t in_use_tokens = 0;
  /// The longest prefix that it served so long ago that the index should show it, and the history's record of that.
  std::uint32_t due_tokens = 0;
  const History::Visit* due = nullptr;
  std::optional<FetchOffer> fetch;
};

struct DecisionInput {
  const Prompt* prompt = nullptr;
  PoolStats* pool = nullptr;
  Time now;
  /// In the order of the candidates.
  std::vector<CandidateState> candidates;
  /// The positions of the eligible ones.
  std::vector<std::size_t> eligible;
  std::vector<History::Step> path;
  /// The candidates' visits on the path, in the order of its steps.
  std::vector<std::pair<const History::Step*, const History::Visit*>> visits;
  /// Some of the pool's workers only prefill or only decode.
  bool has_roles = false;

  std::uint32_t tokens_of(const History::Step& step) const;
  std::uint32_t block_size(const CandidateState& candidate) const;
  /// The hit that a match of this many tokens gives: whole blocks, and never the prompt's last token.
  std::uint32_t hit(const CandidateState& candidate, std::uint32_t matched_tokens) const;
  std::uint32_t hit(const CandidateState& candidate) const { return hit(candidate, candidate.disk_tokens); }

  /// Fills `visits`. The present decision's number tells the candidates from other sources on the path.
  void find_visits(std::uint64_t decision);
  /// Sets each candidate's `due`.
  void find_due_prefixes(const SelectorOptions& options);
  /// Raises each candidate's prefix to what the history says that it was sent and should still hold.
  void add_history(const SelectorOptions& options);
  /// Tells each source whether its index agrees with the history about its due prefix.
  void note_agreement() const;

  /// A source that fails fast has no load, and would look best to every policy. This takes suspects out of `eligible`,
  /// unless they hold the longest prefix or are so many that the others could not carry the traffic.
  void pass_over_suspects();
};

}  // namespace kvatlas::routing
