// The prompts that were routed before any source of their pool had revealed its block size. They were hashed for a
// guessed size, so later turns would not find them in the history if the guess was wrong. Not thread-safe.
#pragma once

#include <list>

#include "history.hpp"

namespace kvatlas::routing {

class EarlyPrompts {
 public:
  /// Beyond this, the oldest are dropped.
  static constexpr std::size_t max_tokens = std::size_t{1} << 20;

  void keep(const Prompt& prompt, std::shared_ptr<SourceStats> source, Time now);
  /// The pool's block size is now known. Puts its prompts into the history for that size, and forgets them.
  void rehash(PoolStats& pool, std::uint32_t block_size, History& history);

 private:
  struct Entry {
    std::vector<Token> tokens;
    HashSeed seed;
    std::uint32_t guessed_size;
    std::shared_ptr<SourceStats> source;
    Time sent;
  };

  std::list<Entry> entries_;
  std::size_t tokens_ = 0;
};

}  // namespace kvatlas::routing
