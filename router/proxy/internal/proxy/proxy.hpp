// The OpenAI-compatible proxy. It has the planner choose a worker for each request, and relays the reply.
// forward.hpp tells the life of one request.
#pragma once

#include <array>
#include <atomic>

#include "front/front_end.hpp"
#include "proxy/options.hpp"

namespace kvatlas {

/// Every method is thread-safe. Those that take an exchange are called on its loop.
class Proxy {
 public:
  /// Throws std::invalid_argument for bad options.
  Proxy(FrontEnd& front, ProxyOptions options);

  /// Whether the path is the proxy's: all of /v1/, and the engines' inference routes outside it, such as /tokenize.
  bool serves(std::string_view path) const;
  /// For ServerOptions::screen. Refuses a request without the token, or for a route that is not passed on.
  void screen(http::Exchange& exchange);
  /// For requests that screen() has let through.
  http::Task<> handle(http::Exchange& exchange);

 private:
  class Forward;

  http::Task<> forward(http::Exchange& exchange, Route route);
  http::Task<> list_models(http::Exchange& exchange);
  static bool is_preflight(const http::Request& request);
  http::Task<> answer_preflight(http::Exchange& exchange);
  /// The Authorization header that goes to an engine with a client's request.
  std::string_view engine_authorization(const http::Request& request) const;
  void count_reply(const http::Exchange& exchange) { front_.counters.count_reply(exchange.status()); }

  FrontEnd& front_;
  const ProxyOptions options_;
};

}  // namespace kvatlas
