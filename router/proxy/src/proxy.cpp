#include "proxy/proxy.hpp"

#include <fmt/core.h>

#include "net/header_lists.hpp"

namespace kvatlas {

Proxy::Proxy(FrontEnd& front, ProxyOptions options) : front_(front), options_(std::move(options)) {
  for (const std::string& route : options_.pass_routes) {
    if (!route.starts_with('/')) {
      throw std::invalid_argument(fmt::format("--pass-route takes a path such as /v1/decisions, not '{}'", route));
    }
  }
}

bool Proxy::serves(std::string_view path) const { return classify(path, options_.pass_routes) != Route::none; }

void Proxy::screen(http::Exchange& exchange) {
  const http::Request& request = exchange.request();
  const std::string_view token = options_.token.value();
  // Anthropic's clients send their key in x-api-key.
  const bool authorized = token.empty() || http::bearer_matches(request.header("authorization"), token) ||
                          http::bearer_matches(fmt::format("Bearer {}", request.header("x-api-key")), token);
  const Route route = classify(request.path, options_.pass_routes);
  if (route != Route::refused && is_preflight(request)) return;
  // A body that is passed on unread is for the engine to judge.
  const bool passed_unread = route == Route::other && request.header(front_.tenant_headers.salt).empty() &&
                             request.header("content-type").find("json") == std::string_view::npos;
  const std::string compressed = passed_unread ? std::string() : http::compression_refusal(request.headers);
  const std::string_view method = route == Route::models ? "GET" : "POST";
  // SGLang's /generate also takes PUT.
  const bool takes_any_method = route == Route::other || route == Route::stored_response || route == Route::generate;
  if (!authorized) {
    exchange.reply_error(401, "the proxy's token is missing or wrong; send it as `Authorization: Bearer TOKEN`",
                         {{"www-authenticate", "Bearer"}});
  } else if (route == Route::refused) {
    exchange.reply_error(403, fmt::format("the proxy passes on inference routes only; send {} to the engine itself, or "
                                          "allow it with --pass-route",
                                          request.path));
  } else if (!takes_any_method && request.method != method) {
    exchange.reply_error(405, fmt::format("{} takes {}", request.path, method), {{"allow", method}});
  } else if (request.method == "POST" && !compressed.empty()) {
    exchange.reply_error(415, compressed, {{"accept-encoding", "identity"}});
  }
  if (exchange.status() != 0) count_reply(exchange);
}

http::Task<> Proxy::handle(http::Exchange& exchange) {
  if (is_preflight(exchange.request())) return answer_preflight(exchange);
  const Route route = classify(exchange.request().path, options_.pass_routes);
  return route == Route::models ? list_models(exchange) : forward(exchange, route);
}

std::string_view Proxy::engine_authorization(const http::Request& request) const {
  // Without a token of its own, a proxy that added the key would open the engines to anyone.
  return options_.token.empty() ? request.header("authorization") : front_.engine_key.bearer();
}

}  // namespace kvatlas
