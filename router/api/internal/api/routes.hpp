// The routes of the API, which docs/http-api.md and openapi.json describe.
#pragma once

#include "api/route_table.hpp"
#include "indexer/query/query.hpp"
#include "routing/dispatcher.hpp"

namespace kvatlas {
class Metrics;
class Monitor;
class Peers;
class Proxy;
class Registry;
class ZmqFeed;
}  // namespace kvatlas

namespace kvatlas::api {

/// What the routes work on. All of it, and this object, must outlive the table's use.
struct Backend {
  Fleet& fleet;
  Selector& selector;
  Dispatcher& dispatcher;
  Registry& registry;
  Peers& peers;
  ZmqFeed& zmq;
  Proxy& proxy;
  Monitor& monitor;
  Metrics& metrics;
  QueryOptions query_options;
  /// Why the service is not ready; empty if it is.
  std::function<std::string_view()> unready;

  // Slow work stays off the loops that serve requests, and a long listing does not hold up a registration.
  http::EventLoop& changes;
  http::EventLoop& listings;
};

/// /query, /query_by_hash and /dump.
void add_index_routes(RouteTable& routes, const Backend& backend);
/// /select, /select_and_reserve, /reservations and /loads.
void add_selection_routes(RouteTable& routes, const Backend& backend);
/// Registering and draining workers, and peers.
void add_worker_routes(RouteTable& routes, const Backend& backend);
/// /workers, /status, /metrics, the probes, /openapi.json and the dashboard.
void add_report_routes(RouteTable& routes, const Backend& backend);

}  // namespace kvatlas::api
