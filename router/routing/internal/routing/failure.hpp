// Why an attempt to serve a request failed. Code tells failures apart by their kind, and never by their text.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>

namespace kvatlas {

enum class FailureKind : std::uint8_t {
  /// No connection could be made, so the worker never saw the request.
  connect,
  /// The connection ended, or carried nonsense, before the reply's first byte.
  closed,
  /// The worker sent nothing for too long.
  timeout,
  /// It answered 429, 502, 503 or 504.
  unavailable,
  /// It answered with any other status from 500 up.
  server_error,
  /// It answered with any other status from 400 up. That is usually the request's own fault.
  rejected,
  /// It answered 200, but its body or one of its events was an error.
  error_in_reply,
  /// It broke its reply off after the first byte.
  broken_reply,
  /// The router itself lacked something, such as a file descriptor. This is never held against a worker.
  router,
};

inline constexpr std::array<std::string_view, 9> failure_kind_names{"connect",        "closed",       "timeout",
                                                                    "unavailable",    "server_error", "rejected",
                                                                    "error_in_reply", "broken_reply", "router"};

constexpr std::string_view to_string(FailureKind kind) { return failure_kind_names.at(static_cast<std::size_t>(kind)); }

struct Failure {
  FailureKind kind = FailureKind::closed;
  /// For people, such as "status 500: CUDA out of memory". It may quote the worker's reply.
  std::string text;
  /// The reply's status, or the code in its error event; 0 if there was no reply.
  int status = 0;

  friend bool operator==(const Failure&, const Failure&) = default;
};

}  // namespace kvatlas
