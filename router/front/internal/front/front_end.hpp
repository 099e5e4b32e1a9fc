// What the HTTP front ends share: the way from a request's headers to a Plan, and the connections to the workers.
// The front ends themselves, the proxy and the API, know nothing of each other.
#pragma once

#include "front/large_bodies.hpp"
#include "front/options.hpp"
#include "net/client.hpp"
#include "net/server.hpp"
#include "routing/plan.hpp"

namespace kvatlas {

/// Create and destroy it from a thread that does not run one of the loops, and destroy the server first.
class FrontEnd {
 public:
  /// Throws std::invalid_argument for bad options.
  FrontEnd(http::LoopGroup& loops, Planner& the_planner, const EngineAccess& engines, TenantHeaders headers);
  ~FrontEnd();

  /// The client that lives on the exchange's loop.
  http::Client& client_for(const http::Exchange& exchange) { return *clients_[exchange.loop().index()]; }

  /// Reads the trusted headers. Throws RequestError if one of them is repeated with another value.
  api::Tenant read_tenant(const http::Request& request) const;

  /// Reads a request that is to be sent on to a worker, on behalf of its tenant. Throws RequestError.
  http::Task<Plan> make_plan(http::Exchange& exchange, Route route, std::string_view id);

  /// Makes the plan's calls to /tokenize. They carry the engines' key, or `client_authorization` if there is none.
  /// It ends early if the client hangs up.
  http::Task<> tokenize(Plan& plan, http::Exchange& exchange, std::string_view client_authorization);

  Planner& planner;
  const TenantHeaders tenant_headers;
  const Secret engine_key;
  LargeBodies large_bodies;

 private:
  http::LoopGroup& loops_;
  std::vector<std::unique_ptr<http::Client>> clients_;
};

}  // namespace kvatlas
