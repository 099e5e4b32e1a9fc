// The candidates that one decision looks at. In a small pool that is all of them.
//
// In a large pool, pricing every source would keep the selector's lock for too long. So the decision looks at the
// sources that hold the most of the prompt, and at a random sample of the rest. Each member of the sample has a weight,
// the number of sources that it stands for, and the pool's sums and means are estimated with those weights.
#pragma once

#include "routing/select/prompt.hpp"

namespace kvatlas::routing {

class Shortlist {
 public:
  /// A pool of up to this many sources is never sampled.
  static constexpr std::size_t max_whole_pool = 128;
  static constexpr std::size_t max_from_history = 8;

  /// Takes the whole pool, which must be in the order of its ids and outlive this object.
  explicit Shortlist(std::span<const Candidate> pool) : pool_(pool) {}

  /// It reads every candidate, so call it before taking the lock.
  void sample(std::uint64_t seed);
  void take_whole_pool() { positions_.clear(); }
  /// Adds a source that the history expects to hold the prompt, unless it is listed already or is not in the pool.
  void add(SourceId id);

  bool is_sample() const { return !positions_.empty(); }
  std::span<const Candidate> pool() const { return pool_; }
  std::span<const Candidate> candidates() const { return is_sample() ? chosen_ : pool_; }
  std::size_t position_in_pool(std::size_t position) const { return is_sample() ? positions_[position] : position; }

 private:
  void take(std::size_t position, double weight);

  std::span<const Candidate> pool_;
  std::vector<Candidate> chosen_;
  std::vector<std::size_t> positions_;
};

}  // namespace kvatlas::routing
