// The smallest requests that make an engine compute, for probing a server whose requests fail.
#pragma once

#include <string>
#include <string_view>

namespace kvatlas {

/// A probe goes the way of the request that failed, since a fault may lie in one route or in streaming alone.
struct ProbeKind {
  /// For a request to `path`. A route without a probe of its own gets that of /v1/completions.
  static ProbeKind like(std::string_view path, bool streamed);

  std::string body(std::string_view model) const;

  std::string_view path = "/v1/completions";
  /// The body's members besides `model` and `stream`.
  std::string_view members = R"("prompt":"Hi","max_tokens":2)";
  bool streamed = false;
};

}  // namespace kvatlas
