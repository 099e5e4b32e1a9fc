// The OpenAI-compatible proxy: it reads a request's prompt, has a worker chosen, and relays the reply.
//
// Create and destroy it from a thread that is not one of the pool's, and destroy the server first. Its other methods
// are thread-safe; those that take an exchange are called on that exchange's loop.
#pragma once

#include "net/server.hpp"
#include "proxy/options.hpp"
#include "proxy/stats.hpp"
#include "routing/dispatcher.hpp"

namespace kvatlas {

namespace proxy {
struct Context;
}

class Proxy {
 public:
  /// Throws std::invalid_argument for bad options.
  Proxy(http::LoopPool& loops, ProxyOptions options, Dispatcher& dispatcher);
  ~Proxy();

  /// Whether the path is the proxy's: all of /v1/, and the engines' inference routes outside it, such as /tokenize.
  bool serves(std::string_view path) const;
  /// For ServerOptions::screen. Refuses a request without the token, or for a route that is not passed on.
  void screen(http::Exchange& exchange);
  /// For requests that screen() has let through.
  void handle(const std::shared_ptr<http::Exchange>& exchange);

  /// Turns an OpenAI body into a query, tokenizing it if need be. Trusted headers of the exchange win over `defaults`,
  /// which gives the routing group, the adapter, and the model and salt for a body that has none.
  /// `done` runs now or later on the exchange's loop, unless the client hangs up, and the query lasts for that call.
  /// Throws RequestError for a bad body; one that `done` throws later becomes the reply.
  void prepare(const std::shared_ptr<http::Exchange>& exchange, std::string body, const Query& defaults,
               std::function<void(Query)> done);

  ProxyStats stats() const;

 private:
  http::LoopPool& loops_;
  std::unique_ptr<proxy::Context> context_;
};

}  // namespace kvatlas
