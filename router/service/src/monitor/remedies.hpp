// The remedies that depend on how a worker's events reach the router: straight from its engine over ZMQ, through a
// relay, from a publisher inside the engine, or from Dynamo. Each names only what that set-up has or could have.
#pragma once

#include "service/monitor/report.hpp"

namespace kvatlas::remedy {

std::string_view for_no_feed(const Report& report);
std::string_view for_silence(const SourceReport& source, Time now);
std::string_view for_missing_events(const SourceReport& source);
std::string_view for_missing_history(const SourceReport& source);
std::string_view for_warm_cache(const SourceReport& source);
std::string_view for_failing_recovery(const SourceReport& source);

}  // namespace kvatlas::remedy
