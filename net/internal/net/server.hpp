// An HTTP/1.1 server, with or without TLS. It reads each request whole, and hands it to a coroutine on one of the event
// loops.
#pragma once

#include "base/address.hpp"
#include "net/buffer_budget.hpp"
#include "net/event_loop.hpp"
#include "net/message.hpp"
#include "net/options.hpp"
#include "net/tls.hpp"

namespace kvatlas::http {

/// One request and its reply. It lasts until its handler ends, and is used only on its own loop.
///
/// Answer with reply(), or stream with begin(), write() and end(). The server adds the framing headers. Once the client
/// has gone these calls do nothing. A HEAD request is shown as GET, and the body of its reply is left out.
class Exchange {
 public:
  virtual const Request& request() const = 0;
  virtual EventLoop& loop() const = 0;
  /// The reply's status; 0 until it has begun.
  virtual int status() const = 0;
  /// A stop is requested when the connection is lost: the client hung up or stalled, or the server stopped. Pass it to
  /// whatever the handler waits for.
  virtual std::stop_token hang_up() = 0;

  void reply(int status, std::string_view content_type, std::string_view body, Headers headers = {});
  /// Replies with error_body().
  void reply_error(int status, std::string_view message, Headers headers = {});
  /// As reply_error(), and with a 429 or a 503 it tells the client when to try again.
  void reply_refusal(int status, std::string_view message, std::vector<Header> headers = {});

  /// The head leaves with the first write() or end(). Without a length the body is chunked.
  virtual void begin(int status, std::string_view content_type, Headers headers = {},
                     std::optional<std::uint64_t> content_length = std::nullopt) = 0;
  /// Sends at once, and keeps what the socket does not take. It then returns false, and the caller should flush().
  virtual bool write(std::string_view data) = 0;
  /// Waits until the socket has taken all that was written. False if the connection is lost.
  virtual Task<bool> flush() = 0;
  /// If a handler ends without this, the connection is cut, so that the client cannot take a part for the whole.
  virtual void end(std::string_view last_data = {}) = 0;

  /// Counts memory that the handler needs for the request against `max_buffered_bytes`, until the body is released.
  /// Throws RequestError with status 503 if there is no room now, and with 413 if there never can be.
  virtual void count_memory(std::size_t bytes) = 0;
  /// Frees the request's body early, for a long reply.
  virtual void release_body() = 0;

 protected:
  ~Exchange() = default;
};

/// A RequestError from a handler becomes the reply, and any other exception a 500.
using Handler = std::function<Task<>(Exchange&)>;

struct ServerOptions {
  /// Port 0 takes any free port.
  HostPort listen;
  ServerLimits limits;
  /// Optional. Sees each request before its body is read, and may refuse it by replying: the place to check a token.
  std::function<void(Exchange&)> screen;
  /// Optional. A client's certificate is verified if it shows one, and it is for `screen` to insist on it.
  std::shared_ptr<const ServerTls> tls;
  /// Optional. It takes the place of `max_buffered_bytes`, so that requests that arrive in another way can share it.
  std::shared_ptr<BufferBudget> buffers;
};

/// Create, drain and destroy it from a thread that does not run one of the loops.
class Server {
 public:
  /// Listens and serves at once. Throws std::runtime_error if the address cannot be bound.
  Server(LoopGroup& loops, ServerOptions options, Handler handler);
  /// Cuts the connections that are still open, and waits for their handlers.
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
