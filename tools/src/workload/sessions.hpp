// Joins the lines of a trace into sessions. Each dialect shows in its own way which turn follows which:
//
//   - AIPerf and Dynamo name the session, and Qwen-Bailian names the turn before.
//   - In a trace that kvatlas recorded, a turn follows a finished request whose prompt it continues.
#pragma once

#include "trace_line.hpp"

namespace kvatlas {

/// Sorts the lines by time, and sets each request's session, delay and repeated output. The timestamps must be in
/// milliseconds, and the ids must fit. Adds to the file's assumptions.
void link_sessions(std::vector<TraceLine>& lines, TraceFile& file);

}  // namespace kvatlas
