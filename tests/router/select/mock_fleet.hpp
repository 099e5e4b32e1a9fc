// A selector over a real catalog, with a clock and caches that the test sets.
#pragma once

#include <numeric>

#include "routing/select/selector.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas::test {

using namespace std::chrono_literals;
using Tokens = std::vector<Token>;

/// Whole blocks of 16 that no other `name` shares.
inline Tokens blocks(std::uint32_t name, std::size_t count) {
  Tokens tokens(count * 16);
  std::iota(tokens.begin(), tokens.end(), name << 16);
  return tokens;
}

inline Tokens operator+(Tokens left, const Tokens& right) {
  left.insert(left.end(), right.begin(), right.end());
  return left;
}

class MockFleet {
 public:
  explicit MockFleet(std::size_t workers, const SelectorOptions& options = {}, std::uint64_t capacity_blocks = 4096)
      : selector(options), capacity_blocks_(capacity_blocks) {
    for (std::size_t worker = 0; worker < workers; ++worker) add_worker();
  }

  void add_worker() {
    sources.push_back(catalog_.open({.model = "m", .worker = std::to_string(sources.size())}, FeedKind::nats));
    sources.back()->set_info({.block_size = 16, .capacity_blocks = {capacity_blocks_}});
    set_state(sources.size() - 1, SyncState::exact);
    pool = catalog_.pool("m", "default");
  }

  void set_state(std::size_t worker, SyncState state, bool silent = false) {
    sources[worker]->update_status([&](FeedStatus& status) {
      status.state = state;
      status.silent = silent;
    });
  }

  void store(std::size_t worker, const Tokens& tokens, Tier tier = Tier::device) {
    const std::vector<LocalHash> locals = local_hashes(tokens, 16);
    const std::vector<SequenceHash> names = sequence_hashes(locals);
    EventBatch events;
    const std::span<StoredBlock> stored = events.add_stored(tier, std::nullopt, locals.size());
    for (std::size_t block = 0; block < locals.size(); ++block) stored[block] = {name_of(names[block]), locals[block]};
    sources[worker]->apply(events);
  }

  void remove(std::size_t worker, const Tokens& tokens) {
    EventBatch events;
    for (const SequenceHash hash : sequence_hashes(local_hashes(tokens, 16))) {
      events.add_removed(Tier::device, 1)[0] = name_of(hash);
    }
    sources[worker]->apply(events);
  }

  Prompt prompt(const Tokens& tokens) const { return token_prompt(*pool, tokens, HashSeed::plain); }

  /// With `only`, no other worker is eligible.
  std::vector<Candidate> candidates(const Prompt& prompt, std::optional<std::size_t> only = {}) const {
    std::vector<Candidate> found = find_candidates(*pool, prompt);
    for (std::size_t worker = 0; only && worker < found.size(); ++worker) found[worker].eligible = worker == *only;
    return found;
  }

  Decision select(const Tokens& tokens) {
    const Prompt asked = prompt(tokens);
    return selector.select(asked, candidates(asked), now, {.explain = true}).value();
  }

  Routed route(const Prompt& asked, std::optional<std::size_t> only = {}) {
    return selector.route(asked, candidates(asked, only), now).value();
  }
  Routed route(const Tokens& tokens, std::optional<std::size_t> only = {}) { return route(prompt(tokens), only); }

  /// Routes a request that stays unfinished.
  std::size_t start(const Tokens& tokens, std::optional<std::size_t> only = {}) {
    return running.emplace_back(route(tokens, only)).decision.candidate;
  }

  /// Routes a request, lets it finish and delivers its events.
  std::size_t serve(const Tokens& tokens, std::optional<std::size_t> only = {}) {
    Routed routed = route(tokens, only);
    store(routed.decision.candidate, tokens);
    routed.reservation.finish(now += 10s);
    return routed.decision.candidate;
  }

  Load load(std::size_t worker) const { return selector.load(sources[worker]->id()); }

  std::vector<std::uint64_t> active_requests() const {
    std::vector<std::uint64_t> requests;
    for (std::size_t worker = 0; worker < sources.size(); ++worker) requests.push_back(load(worker).requests);
    return requests;
  }

 private:
  Catalog catalog_;

 public:
  std::vector<std::shared_ptr<CatalogSource>> sources;
  std::shared_ptr<const Pool> pool;
  Selector selector;
  std::vector<Routed> running;
  Time now;

 private:
  const std::uint64_t capacity_blocks_;
};

}  // namespace kvatlas::test
