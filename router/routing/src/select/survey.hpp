// All that a policy knows at one decision: the index's matches joined with the history and the load.
#pragma once

#include "history.hpp"
#include "routing/select/selector.hpp"

namespace kvatlas::routing {

/// One candidate.
struct Standing {
  const Candidate* candidate = nullptr;
  Account* account = nullptr;
  Load load;
  /// The prefix that it should hold, by the index or by the history: device <= host <= disk.
  std::uint32_t device_tokens = 0;
  std::uint32_t host_tokens = 0;
  std::uint32_t disk_tokens = 0;
  /// The prefix that its unfinished requests share with this one.
  std::uint32_t in_use_tokens = 0;
};

struct Survey {
  const Prompt* prompt = nullptr;
  PoolAccount* pool = nullptr;
  Time now;
  /// In the order of the candidates.
  std::vector<Standing> standings;
  /// The positions of the eligible ones.
  std::vector<std::size_t> eligible;
  std::vector<History::Step> path;

  std::uint32_t tokens_of(const History::Step& step) const;
  std::uint32_t block_size(const Standing& standing) const;
  /// The hit that a match of this many tokens gives: whole blocks, and never the prompt's last token.
  std::uint32_t hit(const Standing& standing, std::uint32_t matched_tokens) const;
  std::uint32_t hit(const Standing& standing) const { return hit(standing, standing.disk_tokens); }

  /// Raises the standings' prefixes to what the path shows. Their accounts carry the number `decision`.
  void add_history(std::uint64_t decision, const SelectorOptions& options);
};

}  // namespace kvatlas::routing
