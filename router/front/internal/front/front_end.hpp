// What the front ends share: the way from a request's headers to a Plan, and the connections to the workers.
// The front ends themselves, the proxy, the picker and the API, know nothing of each other.
#pragma once

#include "front/large_bodies.hpp"
#include "front/options.hpp"
#include "front/request_counters.hpp"
#include "front/waiting_room.hpp"
#include "net/client.hpp"
#include "net/server.hpp"
#include "routing/plan.hpp"

namespace kvatlas {

struct RequestRecord;

/// Create and destroy it from a thread that does not run one of the loops, and destroy the server first.
class FrontEnd {
 public:
  /// Hears of each request for a worker when it has ended, on the request's event loop. It must not block.
  using OnFinished = std::function<void(RequestRecord&&)>;

  /// Throws std::invalid_argument for bad options.
  FrontEnd(http::LoopGroup& loops, Planner& the_planner, const EngineAccess& engines, TenantHeaders headers,
           const QueueOptions& queue, OnFinished finished);
  ~FrontEnd();

  /// The client that lives on the exchange's loop.
  http::Client& client_for(const http::Exchange& exchange) { return per_loop_[exchange.loop().index()]->client; }

  std::string new_request_id();
  /// Reads the trusted headers. Throws RequestError if one of them is repeated with another value.
  api::Tenant read_tenant(const http::Request& request) const;

  /// Reads the headers that give a request its place in the queue. Throws RequestError.
  Ticket read_ticket(const http::Request& request) const;

  /// Reads a request that is to be sent on to a worker, on behalf of its tenant. Throws RequestError.
  http::Task<Plan> make_plan(http::Exchange& exchange, Route route, std::string_view id);

  /// The Authorization header that a client meant for the engines, or nothing if the router has let the client in.
  using ClientKey = std::optional<std::string_view>;

  /// A check of a request's tokens that has yet to start. Most requests have an empty one.
  struct Check {
    std::unique_ptr<TokenCheck> tokens;
    std::string authorization;
  };

  /// Makes the plan's calls for tokens. They carry the engines' key, or the client's if there is none.
  /// It ends early if the client hangs up.
  http::Task<Check> tokenize(Plan& plan, http::Exchange& exchange, ClientKey client_key);
  /// Runs a check in the background, and leaves `check` empty. Call it once the request no longer needs a tokenizer.
  void start(Check& check, http::EventLoop& loop);

  /// Waits a moment for the worker to take its order. A request that got there first would be computed in whole.
  static http::Task<> await_order(std::shared_ptr<Fetch> fetch, http::Exchange& exchange);

  Planner& planner;
  const TenantHeaders tenant_headers;
  const Secret engine_key;
  LargeBodies large_bodies;
  WaitingRoom waiting_room;
  RequestCounters counters;
  const OnFinished on_finished;

 private:
  struct PerLoop {
    PerLoop(http::EventLoop& loop, const http::ClientOptions& options) : client(loop, options), checks(loop) {}

    http::Client client;
    http::TaskGroup checks;
    std::stop_source stop;
  };

  std::string_view authorization_for(const TokenizeCall& call, ClientKey client_key) const;
  http::Task<http::Reply> send(http::EventLoop& loop, const TokenizeCall& call, std::string_view authorization,
                               std::stop_token stop);
  http::Task<> run_check(std::unique_ptr<TokenCheck> check, std::string authorization, http::EventLoop& loop);

  http::LoopGroup& loops_;
  std::atomic<std::uint64_t> next_request_id_;
  std::vector<std::unique_ptr<PerLoop>> per_loop_;
};

}  // namespace kvatlas
