// How the index's costs grow. Each function prints one JSON object.
#pragma once

#include "tools/workload/trace.hpp"

namespace kvatlas::bench {

/// The cost of a block operation at ten times the blocks, and at ten times the workers.
void measure_growth(const Trace& trace);

/// A prefix that 6,400 workers share, long prompts and long conversations.
void measure_extremes();

/// Lookups on more and more threads while 100,000 blocks a second are written.
void measure_threads(const Trace& trace);

}  // namespace kvatlas::bench
