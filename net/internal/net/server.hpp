// An asynchronous HTTP/1.1 server. Handlers run on the pool's loops, several at once, and get whole requests.
#pragma once

#include "base/address.hpp"
#include "net/event_loop.hpp"
#include "net/message.hpp"

namespace kvatlas::http {

/// The views last as long as the Exchange.
struct Request {
  std::string_view method;
  /// The path and the query, as they were sent: not percent-decoded.
  std::string_view target;
  std::string_view path;
  std::string_view query;
  std::vector<Header> headers;
  /// Followed by `json_padding` readable bytes.
  std::string_view body;

  std::string_view header(std::string_view name) const { return find_header(headers, name); }
  /// A query parameter, decoded.
  std::optional<std::string> parameter(std::string_view name) const;
};

/// One request and its reply. Answer with reply(), or with begin(), write() and end(), at once or later.
///
/// Call it only on loop(): another thread keeps the shared pointer and posts there. Once the reply has ended or the
/// client has gone, calls do nothing and the callbacks are dropped, so these may hold whatever serves the request.
/// The server adds the framing headers. HEAD is shown as GET, and its reply's body is left out.
class Exchange {
 public:
  virtual ~Exchange() = default;

  virtual const Request& request() const = 0;
  virtual EventLoop& loop() const = 0;
  /// False once the reply has ended or the client has gone.
  virtual bool open() const = 0;
  /// The reply's status; 0 until it has begun.
  virtual int status() const = 0;

  void reply(int status, std::string_view content_type, std::string_view body, Headers headers = {});
  /// Replies with error_body().
  void reply_error(int status, std::string_view message, Headers headers = {});

  /// The head leaves with the first write() or end(). Without a length the body is chunked.
  virtual void begin(int status, std::string_view content_type, Headers headers = {},
                     std::optional<std::uint64_t> content_length = std::nullopt) = 0;
  /// Sends at once, and keeps what the socket does not take. False asks the caller to wait for on_writable.
  virtual bool write(std::string_view data) = 0;
  virtual void end(std::string_view last_data = {}) = 0;
  /// Cuts the connection, so that the client cannot take part of a reply for all of it.
  virtual void abort() = 0;

  /// Runs each time that everything kept by write() has left.
  virtual void on_writable(Task task) = 0;
  /// Runs if the connection is lost before end(): the client hung up or stalled, or the server stopped. It never runs
  /// inside another call of this class.
  virtual void on_hang_up(Task task) = 0;

  /// Frees the request's body early, for a long reply.
  virtual void release_body() = 0;
};

/// An exception from a handler becomes a 500.
using Handler = std::function<void(const std::shared_ptr<Exchange>&)>;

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
};

struct ServerOptions {
  /// Port 0 takes any free port.
  HostPort listen;
  ServerLimits limits;
  /// Optional. Sees each request before its body is read, and may refuse it by replying: the place to check a token.
  std::function<void(Exchange&)> screen;
};

struct ServerStats {
  std::uint64_t connections = 0;
  std::uint64_t buffered_bytes = 0;
  /// Totals: connections over the limit; requests that were malformed or over a limit; clients cut off as slow.
  std::uint64_t refused_connections = 0;
  std::uint64_t refused_requests = 0;
  std::uint64_t slow_clients = 0;
};

/// Create, drain and destroy it from a thread that is not one of the pool's.
class Server {
 public:
  /// Listens and serves at once. Throws std::runtime_error if the address cannot be bound.
  Server(LoopPool& loops, ServerOptions options, Handler handler);
  /// Cuts what is still open. No handler runs afterwards.
  ~Server();

  std::uint16_t port() const;
  /// Thread-safe.
  ServerStats stats() const;

  /// Stops accepting, closes idle connections and waits for the requests in flight. False if some remain.
  bool drain(Duration timeout);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas::http
