// The pieces of JSON that several replies and the decision log share.
#pragma once

#include "base/json.hpp"
#include "net/server.hpp"
#include "routing/dispatcher.hpp"

namespace kvatlas::api {

/// As it was given: a number or a string.
Json worker_id_json(const Member& member);

/// Each of these adds fields to an object.
void put_source(Json& object, const Member& member);
void put_load(Json& object, const Load& load);
void put_decision(Json& object, const Decision& decision);

/// Whether the key passes the request's query parameters model_name and routing_group.
std::function<bool(const SourceKey&)> source_filter(const http::Request& request);

/// One line, with its line end.
std::string decision_log_line(const Query& query, const Choice& choice);

}  // namespace kvatlas::api
