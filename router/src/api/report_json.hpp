#pragma once

#include "router/src/monitor/report.hpp"
#include "router/src/select/selector.hpp"

namespace kvatlas::api {

/// The body of GET /workers.
std::string workers_json(const Report& report, const std::function<bool(const SourceKey&)>& wanted);

/// The body of GET /status.
std::string status_json(const Report& report, const Selector& selector);

}  // namespace kvatlas::api
