// Works out what each candidate could fetch from its peers, and whether that is quicker than computing it.
#pragma once

#include "decision_input.hpp"

namespace kvatlas::routing {

/// What a fetch is for.
enum class Purpose : bool {
  /// A request waits for it, so it must be quicker than the prefill that it saves.
  request,
  /// It fills a cache ahead of time, and may take as long as it needs.
  copy,
};

/// Sets `fetch` for the eligible candidates that should fetch if they are chosen. Any candidate may lend, even a
/// drained one.
void add_fetch_offers(DecisionInput& input, Purpose purpose);

}  // namespace kvatlas::routing
