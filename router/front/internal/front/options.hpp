#pragma once

#include "net/options.hpp"

namespace kvatlas {

/// How workers are reached, by the front ends and the health checks alike.
struct EngineAccess {
  /// The engines' API key. Health checks and /tokenize carry it, and so do requests that passed the proxy's own token.
  std::string api_key;
  http::ClientOptions client;

  /// The key as the value of an Authorization header; empty if there is none.
  std::string authorization() const { return api_key.empty() ? "" : "Bearer " + api_key; }
};

/// The names of headers that a gateway sets for each tenant; empty to trust none.
struct TenantHeaders {
  std::string group;
  std::string salt;
};

}  // namespace kvatlas
