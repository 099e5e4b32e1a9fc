// `kvatlas serve`: the catalog with its feeds, the selector, the API and the proxy, joined into one service.
#pragma once

#include "api/options.hpp"
#include "feeds/dynamo_feed.hpp"
#include "front/options.hpp"
#include "net/tls.hpp"
#include "proxy/options.hpp"
#include "routing/planner.hpp"
#include "service/monitor/report.hpp"
#include "service/workers/registry.hpp"

namespace kvatlas {

struct HealthOptions {
  /// A new worker is checked at once, and a failing one four times as often.
  Duration interval = std::chrono::seconds(2);
  Duration timeout = std::chrono::seconds(5);
};

struct ServiceOptions {
  HostPort listen;
  std::optional<HostPort> picker_listen;
  /// For both of those. Null to serve without TLS.
  std::shared_ptr<http::ServerTls> tls;
  http::ServerLimits limits;
  std::size_t threads = 1;
  api::AccessOptions access;
  /// /ready waits for the first sync no longer than this. The time runs only while a broker answers or a worker is
  /// known.
  Duration ready_timeout = std::chrono::seconds(15);

  CatalogLimits catalog;
  /// No broker is used if the URL is empty.
  NatsOptions nats;
  SyncOptions sync;
  /// Not used if the subject is empty.
  DynamoOptions dynamo;
  /// ZMQ endpoints at which engines announce themselves by their topic, and how to read those.
  std::vector<std::string> bound_endpoints;
  EngineOptions engine;
  std::vector<std::string> peers;
  http::ClientOptions peer_client;

  SelectorOptions selector;
  PlannerOptions planner;
  QueueOptions queue;
  EngineAccess engines;
  TenantHeaders tenant_headers;
  ProxyOptions proxy;
  HealthOptions health;
  /// Empty for none.
  std::string decision_log;
  std::string request_log;
  /// The key of the prefix hashes in request records. Without one they are left out.
  std::string prefix_key;
};

class Service {
 public:
  /// Starts the feeds. Throws std::invalid_argument for bad options.
  explicit Service(ServiceOptions options);
  ~Service();

  /// Starts to serve, and logs where. Throws std::runtime_error if an address cannot be bound.
  void listen();

  /// Makes /ready fail, and goes on serving.
  void announce_stop();
  /// Stops accepting, turns away the requests in the queue, and waits for the requests in flight. False if some had to
  /// be cut off.
  bool drain(Duration timeout);

  // These are thread-safe.
  Registry& registry();
  /// Opens the logs and the trace again. Throws std::runtime_error if one fails, after trying the others.
  void reopen_logs();
  /// While this is set, the service is not ready, as while it waits for its broker.
  void set_awaits_pods(bool awaits);
  /// Shows a problem of the service as a whole until it is set again with an empty cause.
  void set_problem(Problem problem);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
