// Says why the tokens of a request were not cached.
#pragma once

#include "decision_input.hpp"

namespace kvatlas::routing {

/// Keeps what was known when a request was routed. Once the engine has reported its real hit, settle() gives each
/// missed token a cause.
class MissEvidence {
 public:
  MissEvidence(const DecisionInput& input, const Decision& decision);

  HitReport settle(const Usage& usage) const;

 private:
  /// The tokens up to `end` that no earlier stretch covers.
  struct Stretch {
    std::uint32_t end = 0;
    MissCause cause = MissCause::never_seen;
  };

  std::uint32_t prompt_tokens_;
  /// The hit that was predicted, with what was to be fetched.
  std::uint32_t predicted_;
  bool text_only_;
  /// The prefix that the winner was expected to hold, the one that any source held, and the one that was routed before.
  Stretch expected_;
  Stretch elsewhere_;
  Stretch seen_;
  MissCause rest_ = MissCause::never_seen;
  /// The source behind `elsewhere_`, if that reaches beyond `expected_`.
  std::optional<PassedOver> holder_;
  /// The longest of the three prefixes.
  KnownPrefix known_;
};

}  // namespace kvatlas::routing
