// What is known about one proxied request when it has ended. The request log, the latency metrics and the dashboard's
// list of requests are all made from it.
#pragma once

#include <vector>

#include "routing/failure.hpp"
#include "routing/select/selector.hpp"

namespace kvatlas {

struct FailedAttempt {
  SourceKey source;
  Failure failure;
  /// Whether the request then went to another worker.
  bool retried = false;
};

struct RequestRecord {
  std::string request_id;
  std::string path;

  /// As the client got it; 499 if the client left before any reply.
  int status = 0;
  /// Why the request failed; empty if it did not. A reply with status 200 has failed if it broke off or held an error.
  std::string error;
  bool client_left = false;
  bool streamed = false;

  /// The last worker that was tried. If there was none, the decision and the hit are empty too.
  std::optional<SourceKey> source;
  bool integer_id = false;
  /// The worker that computed the prompt for that one. The predicted hit, the fetch and the hit are then its own.
  std::optional<SourceKey> prefill_source;
  std::vector<FailedAttempt> failed_attempts;

  /// When its body had been read.
  Time arrived;
  /// Waiting for /tokenize; and reading the body, hashing, looking up and choosing, up to the first choice.
  Duration tokenizing{};
  Duration routing{};
  /// Waiting in the queue, if it had to.
  std::optional<Duration> queued;
  /// From its arrival to a stream's first output, and to its end.
  std::optional<Duration> first_output;
  Duration total{};

  bool text_only = false;
  /// Without its costs.
  Decision decision;
  /// Null unless the worker was ordered to fetch a part of the prompt.
  std::shared_ptr<Fetch> fetch;
  /// As the engine reported it.
  Usage usage;
  /// Empty unless the reply was complete.
  HitReport hit;
};

}  // namespace kvatlas
