// The settings and counters of the HTTP server and client, for code that has no need of the classes themselves.
#pragma once

#include <cstdint>
#include <string>

#include "base/time.hpp"

namespace kvatlas::http {

/// Paths of PEM files.
struct TlsFiles {
  /// This side's own certificate, followed by its chain.
  std::string cert_file;
  std::string key_file;
  /// The authorities that the other side's certificate must come from.
  std::string ca_file;
};

struct ClientOptions {
  /// Covers resolving the name, connecting and the TLS handshake.
  Duration connect_timeout = std::chrono::seconds(5);
  /// Shorter than the 5 s after which vLLM and SGLang close an idle connection.
  Duration idle_timeout = std::chrono::seconds(4);
  std::size_t max_idle_per_origin = 256;
  /// For fetch(), which keeps the whole body.
  std::size_t max_reply_bytes = std::size_t{256} << 20;
  /// For HTTPS. Each is optional, and without a CA file the system's authorities are trusted. Changes are picked up.
  TlsFiles tls;
};

struct ServerLimits {
  /// Further connections get 503.
  std::size_t max_connections = 10'000;
  /// The request line and headers; 431 beyond it.
  std::size_t max_head_bytes = std::size_t{64} << 10;
  /// 413 beyond it, from Content-Length alone.
  std::size_t max_body_bytes = std::size_t{64} << 20;
  /// All request bodies in memory together; 503 beyond it.
  std::size_t max_buffered_bytes = std::size_t{1} << 30;
  /// A request must arrive within this time, plus a second for each 64 KiB received (408 otherwise). A client that
  /// takes nothing of a reply for this long is cut off.
  Duration client_timeout = std::chrono::seconds(30);
  /// Between requests. It is longer than the 60 s of common load balancers, so that they close first.
  Duration idle_timeout = std::chrono::seconds(120);

  /// These throw RequestError, with status 431 and 413, if a request may not be this large.
  void check_head(std::size_t bytes) const;
  void check_body(std::uint64_t bytes) const;
};

struct ServerStats {
  std::uint64_t connections = 0;
  std::uint64_t buffered_bytes = 0;
  /// Totals: connections over the limit; requests that were malformed or over a limit; clients cut off as slow.
  std::uint64_t refused_connections = 0;
  std::uint64_t refused_requests = 0;
  std::uint64_t slow_clients = 0;
};

}  // namespace kvatlas::http
