// An HTTP/1.1 client with HTTPS, which keeps its connections alive. A client and its calls live on one event loop.
#pragma once

#include <stdexcept>

#include "base/address.hpp"
#include "net/event_loop.hpp"
#include "net/message.hpp"
#include "net/options.hpp"

namespace kvatlas::http {

class ConnectionPool;

class Client {
 public:
  /// Throws std::invalid_argument if the TLS files cannot be used.
  explicit Client(EventLoop& loop, ClientOptions options = {});
  ~Client();

  /// Sends a request and collects the whole reply. A failure is reported in the Reply, and not thrown.
  Task<Reply> fetch(const Url& url, const ClientRequest& request, Duration timeout, std::stop_token stop = {});

 private:
  friend class Call;
  std::unique_ptr<ConnectionPool> pool_;
};

class CallFailed : public std::runtime_error {
 public:
  CallFailed(const std::string& reason, Mishap what_happened) : std::runtime_error(reason), mishap(what_happened) {}

  Mishap mishap;
};

/// One request whose reply is read as it arrives. Destroying it before the reply's end closes the connection, which is
/// how an engine learns that the request is cancelled. It must not outlive its Client.
///
/// A request is sent a second time, on a new connection, only if that is certain to be harmless: it is a GET, or the
/// server had closed a kept connection before the request arrived. One that the server may have read could be the very
/// thing that ended it.
class Call {
 public:
  /// A stop request aborts the call.
  explicit Call(Client& client, std::stop_token stop = {});
  ~Call();

  /// Sends the request and waits for the head of the reply. Throws CallFailed.
  Task<> send(const Url& url, const ClientRequest& request);
  /// Valid after send(), for as long as the call.
  const Head& head() const;

  /// The numeric address that the reply comes from. Valid after send().
  std::string address() const;
  /// Hands each piece of the body to `take` as it arrives, until the body ends or `take` returns false. It can be
  /// called again to go on. A piece is valid during that call, and only the last one can be empty. Throws CallFailed.
  ///
  /// With a callback, a streamed token does not have to resume a coroutine.
  Task<> read(std::function<bool(std::string_view piece)> take);
  /// Whether the last piece has been handed over, or is being handed over now.
  bool done() const;

  /// Makes the present wait, or else the next one, fail as timed out, with this reason.
  void abort(std::string reason);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas::http
