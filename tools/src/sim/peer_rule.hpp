// The routing rules of other routers, so that a simulation can compare what users would otherwise run. Only the
// simulator has them. Like the originals in their default set-ups they get no cache events: they remember the prompts
// that they have sent to each worker, and poll the workers' gauges.
#pragma once

#include <random>

#include "engine.hpp"

namespace kvatlas::sim {

class PeerRule {
 public:
  virtual ~PeerRule() = default;

  /// Call it before anything that happens at `now`. It reads the gauges if a poll has come due by then.
  void poll(const std::deque<Engine>& engines, Time now);
  /// Chooses a worker for a prompt, and remembers that.
  std::size_t route(std::span<const LocalHash> hashes, std::uint32_t tokens);
  void finished(std::size_t worker) { --workers_[worker].in_flight; }

 protected:
  struct Worker {
    Gauges gauges;
    /// The used blocks as a share of the cache.
    double cache_usage = 0;
    std::size_t sent_since_poll = 0;
    std::size_t in_flight = 0;
    /// The longest prefix of the present prompt that it has been sent.
    std::size_t matched_blocks = 0;
  };

  struct Traits {
    Duration poll_interval;
    /// For each worker. The least recently sent prompts are forgotten beyond it.
    std::uint64_t remembered_tokens = 0;
    /// Only this much of a prompt is looked at.
    std::uint32_t matched_tokens = max_trace_tokens;
  };

  PeerRule(const Settings& settings, const Traits& traits);

  /// Returns a score for each worker. The highest wins, and ties are broken at random.
  virtual std::vector<double> score(std::span<const Worker> workers, std::size_t prompt_blocks) const = 0;

 private:
  const Traits traits_;
  const std::uint32_t block_size_;
  const std::uint64_t cache_blocks_;
  std::vector<Worker> workers_;
  std::deque<BlockManager> memories_;
  Time next_poll_;
  std::mt19937_64 random_;
};

/// `run_tokens` is at least the sum of all the run's prompts, so no rule needs to remember more.
std::unique_ptr<PeerRule> make_smg_rule(const Settings& settings, std::uint64_t run_tokens);
std::unique_ptr<PeerRule> make_llm_d_rule(const Settings& settings, std::uint64_t run_tokens);

}  // namespace kvatlas::sim
