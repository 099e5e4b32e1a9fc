#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "base/secret.hpp"
#include "base/time.hpp"

namespace kvatlas {

struct RequestRecord;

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
  /// Optional. Hears of each inference request when it has ended, on the request's event loop. It must not block.
  std::function<void(RequestRecord&&)> on_finished;
};

struct ProxyStats {
  std::uint64_t active_requests = 0;
  /// Requests that have ended, by status. 499 stands for a client that left before any reply.
  std::map<int, std::uint64_t> replies;
  std::uint64_t retries = 0;
  /// Requests for which no worker was left.
  std::uint64_t unserved = 0;
  std::uint64_t hang_ups = 0;
  /// Replies that a worker broke off after their first byte.
  std::uint64_t broken_replies = 0;
};

}  // namespace kvatlas
