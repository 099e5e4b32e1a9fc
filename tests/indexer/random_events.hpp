#pragma once

#include <kvatlas/events/event_sink.hpp>

#include <random>
#include <vector>

namespace kvatlas::test {

/// Events on a few overlapping prompts, in no sensible order: holes, refills, late parents, duplicates, several names
/// for one block, every tier, and names that contradict themselves.
class RandomEvents {
 public:
  explicit RandomEvents(std::uint64_t seed);

  void play_one(EventSink& sink);
  const std::vector<std::vector<LocalHash>>& prompts() const { return prompts_; }
  std::size_t below(std::size_t limit) { return random_() % limit; }

 private:
  std::mt19937_64 random_;
  std::vector<std::vector<LocalHash>> prompts_;
  std::size_t tiers_;
  bool aliases_;
};

}  // namespace kvatlas::test
