#pragma once

#include "net/client.hpp"

namespace kvatlas {

/// How workers are reached, by the proxy and the health checks alike.
struct EngineAccess {
  /// The engines' API key. Health checks and /tokenize carry it, and so do requests that passed the proxy's own token.
  std::string api_key;
  http::ClientOptions client;
};

struct ProxyOptions {
  EngineAccess engines;
  /// The bearer token that clients must show. If there is none, their Authorization header goes on to the engine.
  std::string token;

  /// If false, text and chat are routed on the history of text prefixes alone.
  bool tokenize = true;
  /// A server with /tokenize. If it is empty, the workers take turns.
  std::string tokenizer_url;
  /// For each started MiB of the prompt.
  Duration tokenizer_timeout = std::chrono::seconds(2);

  /// How often a request that a worker has received is sent to another. Failures to connect do not count.
  std::uint32_t max_retries = 2;
  /// A worker that sends nothing for this long has failed the request.
  Duration reply_timeout = std::chrono::minutes(30);
  /// The same, once its reply has begun and its health checks go unanswered.
  Duration frozen_timeout = std::chrono::seconds(30);
  /// Further paths to pass on to a lightly loaded worker.
  std::vector<std::string> pass_routes;

  /// Names of headers to trust; empty to trust none. The first selects the routing group, the second sets the salt.
  std::string group_header;
  std::string salt_header;

  /// Score each request and reply with the decision, forwarding nothing.
  bool shadow = false;
  /// Set if scores are secret: the token that lets a client see them without an engine having accepted its request.
  std::string query_token;
};

}  // namespace kvatlas
