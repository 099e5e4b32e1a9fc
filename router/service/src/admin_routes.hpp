// The routes by which operators change and watch the service. docs/http-api.md and openapi.json describe them.
#pragma once

#include "api/route_table.hpp"
#include "routing/fleet.hpp"

namespace kvatlas {

class Drains;
class Metrics;
class Monitor;
class Peers;
class RecentRequests;
class Registry;
class Selector;
class ZmqFeed;

namespace api {

/// What the routes work on. All of it, and this object, must outlive the table's use.
struct Backend {
  Fleet& fleet;
  Selector& selector;
  Registry& registry;
  Peers& peers;
  ZmqFeed& zmq;
  Monitor& monitor;
  Metrics& metrics;
  /// Why the service is not ready; empty if it is.
  std::function<std::string_view()> unready;

  // Slow work stays off the loops that serve requests, and a long listing does not hold up a registration.
  Executor& changes;
  Executor& listings;
  /// Scrapes have a thread and a short queue of their own, so that no number of them holds up /status.
  Executor& scrapes;

  const RecentRequests& requests;
};

/// Registering and draining workers, and peers.
void add_worker_routes(RouteTable& routes, const Backend& backend, Drains& drains);
/// /workers, /status, /requests, /metrics, the probes, /openapi.json and the dashboard.
void add_report_routes(RouteTable& routes, const Backend& backend);

}  // namespace api
}  // namespace kvatlas
