// The pieces of JSON that several replies and the decision log share.
#pragma once

#include "base/json.hpp"
#include "net/message.hpp"
#include "routing/planner.hpp"

namespace kvatlas::api {

/// As it was given: a number or a string.
Json worker_id_json(const FleetSource& source);

/// Each of these adds fields to an object.
void put_source(Json& object, const FleetSource& source);
void put_load(Json& object, const Load& load);
void put_decision(Json& object, const Decision& decision);

/// Whether the key passes the request's query parameters model_name and routing_group.
std::function<bool(const SourceKey&)> source_filter(const http::Request& request);

/// One line, with its line end.
std::string decision_log_line(const Query& query, const Choice& choice);

}  // namespace kvatlas::api
