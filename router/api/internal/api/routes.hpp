// The routes for gateways that do their own forwarding. docs/http-api.md and openapi.json describe them.
// The arguments of each function must outlive the table's use.
#pragma once

#include "api/route_table.hpp"
#include "front/front_end.hpp"

namespace kvatlas::api {

/// /query, /query_by_hash and /dump. Dumps are rendered on `listings`.
void add_index_routes(RouteTable& routes, FrontEnd& front, Executor& listings);

/// /select, /select_and_reserve, /reservations and /loads.
void add_selection_routes(RouteTable& routes, FrontEnd& front);

}  // namespace kvatlas::api
