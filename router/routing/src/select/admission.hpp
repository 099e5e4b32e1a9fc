// Decides whether a request goes to a worker now, or waits in the router's queue.
//
// A turn whose conversation is still cached is cheap, and keeps it cached, so it always goes. Any other turn brings a
// conversation into the caches, and pushes another out. While the caches are overcommitted, such turns go only as fast
// as the pool's ThroughputModel has room for them.
#pragma once

#include "decision_input.hpp"

namespace kvatlas::routing {

/// `arrived` is when the request reached the router, since a wait there is not part of its pause.
Turn turn_of(const DecisionInput& input, Time arrived);

Resources resources_of(const DecisionInput& input);

/// If the request may go, this takes the workers that are at their cap out of `input.eligible`.
Hold admit(DecisionInput& input, const Turn& turn, const Patience& patience, const SelectorOptions& options);

}  // namespace kvatlas::routing
