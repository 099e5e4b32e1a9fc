#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/secret.hpp"
#include "base/time.hpp"

namespace kvatlas {

struct ProxyOptions {
  /// The bearer token that clients must show. If there is none, their Authorization header goes on to the engine.
  Secret token;
  /// Not empty if scores are secret. Each of these tokens lets a client see them without an engine's consent.
  std::vector<Secret> score_tokens;
  /// A worker that sends nothing for this long has failed the request.
  Duration reply_timeout = std::chrono::minutes(30);
  /// The same, once its reply has begun and its health checks go unanswered.
  Duration frozen_timeout = std::chrono::seconds(30);
  /// Further paths to pass on to a lightly loaded worker.
  std::vector<std::string> pass_routes;
  /// Score each request and reply with the decision, forwarding nothing.
  bool shadow = false;
};

}  // namespace kvatlas
