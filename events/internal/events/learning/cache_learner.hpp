// Learns what a warm cache holds from the prompts that routers send to it. It does no I/O, reads no clock and is not
// thread-safe.
//
// An engine announces a hot system prompt once. A reader that starts later sees only stores under an unknown parent,
// and they would stay orphans for as long as that prompt stays hot. But a router has just sent the prompt that caused
// such a store. If the orphans are blocks k to n of that prompt, then their parent is block k - 1, and the engine holds
// blocks 0 to k - 1.
//
// PromptMatcher decides which prompt a store belongs to, and InferredBlocks keeps the prefixes while they are true.
// docs/warm-caches.md gives the rules.
#pragma once

#include "events/engine/normaliser_state.hpp"
#include "events/learning/inferred_blocks.hpp"
#include "events/learning/prompt_matcher.hpp"

namespace kvatlas {

class CacheLearner {
 public:
  /// The learner tells `normaliser`, which must outlive it, the cache salts that it finds.
  explicit CacheLearner(NormaliserState& normaliser);

  void take_reports(PromptInbox& prompts);
  /// Takes in the events that have just been applied to the cache, and changes the cache if there is anything to learn.
  void learn(const EventBatch& events, Time now, const EditCache& edit);
  /// Whether it has no prompts to match and no inferences to keep true.
  bool is_idle() const { return matcher_.empty() && inferred_.size() == 0; }

  /// The next learn() adds these again, if the cache still has blocks that follow them.
  void restore(std::vector<Inference> inferences) { restored_ = std::move(inferences); }
  const InferredBlocks& inferred() const { return inferred_; }

 private:
  struct Evidence;
  class Observer;

  void take_in(const PromptEnded& end, Time now);
  void infer_from(const Evidence& evidence, Resolver& cache, Time now);
  void store_with_salt(std::span<const Orphans::Block> chain, const PromptSent& prompt, Resolver& cache);

  NormaliserState& normaliser_;
  PromptMatcher matcher_;
  InferredBlocks inferred_;
  std::vector<Inference> restored_;
};

}  // namespace kvatlas
