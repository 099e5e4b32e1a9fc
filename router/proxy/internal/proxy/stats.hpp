#pragma once

#include <cstdint>
#include <map>
#include <string>

namespace kvatlas {

struct TokenizerStats {
  std::uint64_t calls = 0;
  std::uint64_t failures = 0;
  /// Requests that went without tokens: because the calls failed or a breaker was open, and because they cannot be
  /// tokenized (images, /v1/responses, /v1/messages, a prompt that the tokenizer refuses).
  std::uint64_t fallbacks = 0;
  std::uint64_t untokenizable = 0;
  /// Whether some model's latest request went without tokens because of a failure.
  bool failing = false;
  /// Whether some model's breaker is open, so that its tokenizer is only probed.
  bool breaker_open = false;
  std::string last_error;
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
  TokenizerStats tokenizer;
};

}  // namespace kvatlas
