// Says why the tokens of a request were not cached.
#pragma once

#include "survey.hpp"

namespace kvatlas::routing {

/// What was known at the decision. The split waits for the end of the request, when the engine has told its hit.
class MissEvidence {
 public:
  MissEvidence(const Survey& survey, const Decision& decision);

  /// The request's share of the totals.
  Traffic settle(const Usage& usage) const;

 private:
  /// The tokens up to `end` that no earlier stretch covers.
  struct Stretch {
    std::uint32_t end = 0;
    MissCause cause = MissCause::never_seen;
  };

  std::uint32_t prompt_tokens_;
  bool text_only_;
  /// Expected at the winner, held by another source, and routed before.
  Stretch expected_;
  Stretch elsewhere_;
  Stretch seen_;
  MissCause rest_ = MissCause::never_seen;
};

}  // namespace kvatlas::routing
