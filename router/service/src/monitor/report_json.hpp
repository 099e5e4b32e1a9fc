#pragma once

#include "routing/select/selector.hpp"
#include "service/monitor/report.hpp"

namespace kvatlas::api {

/// The body of GET /workers.
std::string workers_json(const Report& report, const std::function<bool(const SourceKey&)>& wanted);

/// The body of GET /status.
std::string status_json(const Report& report, const Selector& selector);

}  // namespace kvatlas::api
