// Tells the feed of a source whose history is incomplete about a prompt that is sent there, so that the feed can learn
// what the source holds. events/learning/cache_learner.hpp says how.
#pragma once

#include "routing/select/prompt.hpp"

namespace kvatlas::routing {

/// One request's reports. It does nothing if the source has nothing to learn, or the prompt has no blocks of tokens.
class PromptReporter {
 public:
  PromptReporter() = default;
  /// `id` must differ between the requests of all replicas.
  PromptReporter(const Candidate& winner, const Prompt& prompt, std::uint64_t id);

  /// It may hash the prompt again, so call it outside the selector's lock.
  void sent(const Candidate& winner, const Prompt& prompt) const;
  void ended(bool served, std::optional<std::uint32_t> cached_tokens) const;

 private:
  void send(const Candidate& winner, const Prompt& prompt, std::uint32_t block_size) const;

  std::shared_ptr<const PromptListener> listener_;
  std::uint64_t id_ = 0;
};

}  // namespace kvatlas::routing
