// Finds how many sessions a fleet can hold, by doubling their number until it is too many and then closing in.
#pragma once

#include "tools/sim/study.hpp"

namespace kvatlas::sim {

Capacity find_capacity(const Trace& trace, const TraceSummary& summary, const Plan& plan);

}  // namespace kvatlas::sim
