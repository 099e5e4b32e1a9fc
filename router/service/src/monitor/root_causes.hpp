// One fault often trips several checks. When an engine dies, its health check fails, its event socket closes and its
// /tokenize stops answering. This keeps the problem that names the fault, and drops those that only follow from it.
#pragma once

#include "service/monitor/report.hpp"

namespace kvatlas {

/// Call it once all problems have been found.
void keep_root_causes(Report& report);

/// Whether a source's events are cut off because its broker does not answer.
bool broker_is_down(const Report& report, FeedKind feed);

}  // namespace kvatlas
