// An asynchronous HTTP/1.1 client with keep-alive pools and HTTPS. It and its calls live on one loop.
#pragma once

#include "base/address.hpp"
#include "net/event_loop.hpp"
#include "net/message.hpp"

namespace kvatlas::http {

struct ClientOptions {
  /// Covers resolving the name, connecting and the TLS handshake.
  Duration connect_timeout = std::chrono::seconds(5);
  /// Shorter than the 5 s after which vLLM and SGLang close an idle connection.
  Duration idle_timeout = std::chrono::seconds(4);
  std::size_t max_idle_per_origin = 256;
  /// For fetch(), which keeps the whole body.
  std::size_t max_reply_bytes = std::size_t{256} << 20;
  /// The authorities to trust for HTTPS, in place of the system's.
  std::string tls_ca_file;
};

/// The client adds Host and Content-Length, and Content-Type: application/json to a body that has no type.
struct ClientRequest {
  std::string_view method = "GET";
  /// Follows the URL's own path.
  std::string_view target;
  std::vector<Header> headers;
  std::string_view body;
};

struct ReplyHead {
  int status = 0;
  std::vector<Header> headers;
  std::optional<std::uint64_t> content_length;
};

struct Failure {
  std::string reason;
  /// False if no connection could be made, so that the server never saw the request.
  bool reached = true;
};

/// Receives a reply as it arrives. The arguments last only during a call. No method runs inside Client::send(), and
/// each may destroy the Call.
class ReplyReader {
 public:
  virtual void on_head(const ReplyHead& head) = 0;
  /// Everything that one read brought, without chunk framing. Only the last piece can be empty.
  virtual void on_body(std::string_view data, bool last) = 0;
  /// Ends the call, before or after on_head.
  virtual void on_failure(const Failure& failure) = 0;

 protected:
  ~ReplyReader() = default;
};

/// A whole reply, or the reason that there is none.
struct Reply {
  /// 0 if there is no reply.
  int status = 0;
  std::string failure;
  bool timed_out = false;
  std::vector<std::pair<std::string, std::string>> headers;
  /// Its capacity leaves `json_padding` bytes after it.
  std::string body;

  std::string_view header(std::string_view name) const;
};

/// A request in flight. Destroying it cancels the request by closing its connection. It must not outlive its Client.
class Call {
 public:
  virtual ~Call() = default;
  /// Stops reading, so that the sender slows down.
  virtual void pause() = 0;
  virtual void resume() = 0;
};

class Client {
 public:
  /// Throws std::invalid_argument if the CA file cannot be used.
  explicit Client(EventLoop& loop, ClientOptions options = {});
  ~Client();

  /// The request's body is not copied: it must last until on_head, on_failure or the Call's end.
  [[nodiscard]] std::unique_ptr<Call> send(const Url& url, const ClientRequest& request, ReplyReader& reader);

  /// Copies the request and collects the whole reply. `done` runs once, never inside this call, unless the Call is
  /// destroyed first. It may destroy the Call.
  [[nodiscard]] std::unique_ptr<Call> fetch(const Url& url, const ClientRequest& request, Duration timeout,
                                            std::function<void(Reply)> done);

  class Pool;

 private:
  std::unique_ptr<Pool> pool_;
};

/// For threads that may wait. It keeps its connections alive between requests. One thread uses it at a time.
class BlockingClient {
 public:
  explicit BlockingClient(ClientOptions options = {}) : client_(loop_, std::move(options)) {}

  /// Returns a reply of any status. Throws std::runtime_error, naming the URL and the cause, if there is none.
  Reply fetch(const Url& url, const ClientRequest& request, Duration timeout = std::chrono::seconds(30));

 private:
  EventLoop loop_;
  Client client_;
};

}  // namespace kvatlas::http
