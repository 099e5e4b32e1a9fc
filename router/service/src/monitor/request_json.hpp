// A finished request as JSON, for the request log and GET /requests. docs/request-log.md describes the fields, and
// tests/golden/request-log-v1.jsonl pins them.
#pragma once

#include "request_outcome.hpp"

namespace kvatlas {

struct FinishedRequest {
  RequestRecord record;
  /// The Unix time of its arrival.
  std::int64_t time_ms = 0;
  /// The known prefix in the form that `kvatlas replay --prefix` takes; empty if there is none.
  std::string prefix_hash;
};

/// Appends one object, without a line end.
void append_request_json(std::string& out, const FinishedRequest& request, Audience audience);

}  // namespace kvatlas
