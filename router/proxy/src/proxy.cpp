#include "proxy/proxy.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>

#include "base/request_error.hpp"
#include "forward.hpp"
#include "proxy/model_list.hpp"

namespace kvatlas {
namespace {

using proxy::Route;

void check_options(const ProxyOptions& options) {
  for (const std::string& route : options.pass_routes) {
    if (!route.starts_with('/')) {
      throw std::invalid_argument(fmt::format("--pass-route takes a path such as /v1/decisions, not '{}'", route));
    }
  }
  for (const std::string& name : {options.group_header, options.salt_header}) {
    if (!std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) || c == '-' || c == '_'; })) {
      throw std::invalid_argument(fmt::format("'{}' is not a header's name, such as x-tenant", name));
    }
  }
  if (!options.tokenize && !options.tokenizer_url.empty()) {
    throw std::invalid_argument("--tokenizer-url and --no-tokenize exclude each other");
  }
}

/// An OpenAI body on its way to becoming a query.
struct Preparation {
  Query query() const {
    return {.model = request.model,
            .routing_group = routing_group,
            .lora_name = lora_name,
            .cache_salt = request.cache_salt,
            .tokens = request.tokens,
            .text = request.text};
  }

  std::string body;
  proxy::InferenceRequest request;
  std::string routing_group;
  std::string lora_name;
  std::unique_ptr<http::Call> call;
};

}  // namespace

Proxy::Proxy(http::LoopPool& loops, ProxyOptions options, Dispatcher& dispatcher) : loops_(loops) {
  check_options(options);
  context_ = std::make_unique<proxy::Context>(std::move(options), dispatcher);
  for (std::size_t i = 0; i < loops.size(); ++i) {
    context_->clients.push_back(std::make_unique<http::Client>(loops[i], context_->options.engines.client));
  }
}

Proxy::~Proxy() {
  for (std::size_t i = 0; i < loops_.size(); ++i) loops_.run_on(i, [&] { context_->clients[i].reset(); });
}

bool Proxy::serves(std::string_view path) const {
  return proxy::classify(path, context_->options.pass_routes) != Route::none;
}

void Proxy::screen(http::Exchange& exchange) {
  const http::Request& request = exchange.request();
  const std::string& token = context_->options.token;
  // Anthropic's clients send their key in x-api-key.
  const bool authorized = token.empty() || http::bearer_matches(request.header("authorization"), token) ||
                          http::bearer_matches(fmt::format("Bearer {}", request.header("x-api-key")), token);
  const Route route = proxy::classify(request.path, context_->options.pass_routes);
  const std::string_view method = route == Route::models ? "GET" : "POST";
  if (!authorized) {
    exchange.reply_error(401, "the proxy's token is missing or wrong; send it as `Authorization: Bearer TOKEN`",
                         {{"www-authenticate", "Bearer"}});
  } else if (route == Route::refused) {
    exchange.reply_error(403, fmt::format("the proxy passes on inference routes only; send {} to the engine itself, or "
                                          "allow it with --pass-route",
                                          request.path));
  } else if (route != Route::other && route != Route::stored_response && request.method != method) {
    exchange.reply_error(405, fmt::format("{} takes {}", request.path, method), {{"allow", method}});
  }
  if (exchange.status() != 0) context_->count_reply(exchange.status());
}

void Proxy::handle(const std::shared_ptr<http::Exchange>& exchange) {
  const Route route = proxy::classify(exchange->request().path, context_->options.pass_routes);
  if (route == Route::models) return proxy::list_models(*context_, exchange);
  proxy::forward(*context_, exchange, route);
}

void Proxy::prepare(const std::shared_ptr<http::Exchange>& exchange, std::string body, const Query& defaults,
                    std::function<void(Query)> done) {
  const auto preparation = std::make_shared<Preparation>();
  preparation->body = std::move(body);
  const std::size_t size = preparation->body.size();
  preparation->body.resize(size + json_padding);
  proxy::InferenceRequest& request = preparation->request;
  request = proxy::read_inference_request(std::string_view(preparation->body).substr(0, size));
  if (request.model.empty()) request.model = defaults.model;
  if (request.cache_salt.empty()) request.cache_salt = defaults.cache_salt;
  if (const auto salt = context_->trusted_salt(exchange->request()); !salt.empty()) request.cache_salt = salt;
  preparation->routing_group = context_->routing_group(exchange->request(), defaults.routing_group);
  preparation->lora_name = defaults.lora_name;

  const auto on_tokens = [exchange, done, &prepared = *preparation](std::vector<Token> tokens) {
    prepared.request.tokens = std::move(tokens);
    try {
      done(prepared.query());
    } catch (const RequestError& error) {
      exchange->reply_error(error.status(), error.what());
    } catch (const std::exception& error) {
      exchange->reply_error(500, fmt::format("internal error: {}", error.what()));
    }
  };
  // The exchange's own Authorization header is meant for this service, so it stays here.
  preparation->call =
      context_->tokenizer.tokenize(context_->client_for(*exchange), request, preparation->query(), {}, on_tokens);
  if (!preparation->call) return done(preparation->query());
  exchange->on_hang_up([preparation] {});
}

ProxyStats Proxy::stats() const {
  const proxy::Context& context = *context_;
  ProxyStats stats{.active_requests = context.active_requests,
                   .retries = context.retries,
                   .unserved = context.unserved,
                   .hang_ups = context.hang_ups,
                   .broken_replies = context.broken_replies,
                   .tokenizer = context.tokenizer.stats()};
  for (std::size_t status = 0; status < context.replies.size(); ++status) {
    if (const std::uint64_t count = context.replies[status]) stats.replies[static_cast<int>(status)] = count;
  }
  return stats;
}

}  // namespace kvatlas
