#pragma once

#include "base/secret.hpp"
#include "net/options.hpp"

namespace kvatlas {

/// How workers are reached, by the front ends and the health checks alike.
struct EngineAccess {
  /// The engines' API key. Health checks and /tokenize carry it, and so do requests that passed the proxy's own token.
  Secret api_key;
  http::ClientOptions client;
};

/// The names of headers that a gateway sets for each tenant; empty to trust none.
struct TenantHeaders {
  std::string group;
  std::string salt;
  std::string priority;
};

}  // namespace kvatlas
