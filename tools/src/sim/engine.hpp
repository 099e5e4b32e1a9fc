// One simulated worker: a real block manager under a model of continuous batching.
//
// Each step gives every decoding request one token, and computes the next prompt tokens in the order of arrival. A
// request starts once the cache has room for its prompt and its whole output, so none is ever preempted.
#pragma once

#include <kvatlas/blockmgr/block_manager.hpp>

#include <deque>
#include <map>

#include "events/event_batch.hpp"
#include "tools/sim/simulation.hpp"

namespace kvatlas::sim {

/// Options for a block manager that tracks blocks without storing their bytes, and announces its changes to `events`.
BlockManagerOptions bookkeeping_options(std::uint32_t block_size, std::uint64_t cache_tokens, EventSink* events);

/// Puts a request's blocks into a cache, as far as they fit, and returns the tokens of its prompt that were there.
std::size_t serve_at_once(BlockManager& cache, std::span<const LocalHash> hashes, std::size_t prompt_tokens);

/// What an engine's metrics say of its load.
struct Gauges {
  std::size_t waiting = 0;
  std::size_t running = 0;
  /// The blocks of the device's cache that running requests hold.
  std::uint64_t used_blocks = 0;
};

/// A request as an engine gets it.
struct Work {
  std::size_t id = 0;
  /// They go on into the output as far as a later prompt repeats that.
  std::vector<LocalHash> hashes;
  std::uint32_t input_tokens = 0;
  std::uint32_t output_tokens = 0;
  /// When it left the router. A request that has waited for a fetch keeps the place in line that this gives it.
  Time sent;
};

class Engine {
 public:
  class Listener {
   public:
    virtual void first_token(std::size_t request) = 0;
    virtual void finished(std::size_t request, std::uint32_t cached_tokens) = 0;
    virtual void announced(std::size_t worker, EventBatch events) = 0;

   protected:
    ~Listener() = default;
  };

  Engine(const Settings& settings, std::size_t worker, Listener& listener);

  void submit(Work work, Time now);
  /// When advance() is next due; nothing while the engine is idle.
  std::optional<Time> due() const;
  void advance();
  Gauges gauges() const;

  /// How many of a chain's first blocks any tier holds.
  std::size_t cached_blocks(std::span<const LocalHash> chain) const;
  /// Puts a chain that a peer has sent into the host tier, if there is room.
  void receive(std::span<const LocalHash> chain);

 private:
  struct Job : Work {
    std::optional<Slot> slot;
    std::uint32_t cached_tokens = 0;
    std::uint32_t computed_tokens = 0;
  };

  void start_step(Time now);
  /// Returns the tokens that it loads from the host, or nothing if there is no room for it yet.
  std::optional<std::size_t> admit(Job& job);

  const Settings& settings_;
  const std::size_t worker_;
  Listener& listener_;
  EventBatch events_;
  BlockManager blocks_;
  const std::size_t capacity_tokens_;

  std::deque<Job> waiting_;
  /// The jobs whose prefill ends with the current step.
  std::vector<Job> prefilled_;
  /// The decoding jobs, keyed by the number of the step that produces their last token.
  std::multimap<std::uint64_t, Job> decoding_;
  std::uint64_t steps_done_ = 0;

  // Consecutive steps that only decode all take the same time, so they are simulated as one run. A new request cuts the
  // run short.
  Time run_start_;
  Duration step_time_{};
  std::int64_t run_steps_ = 0;
};

}  // namespace kvatlas::sim
