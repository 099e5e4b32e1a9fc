// A client's connection to one origin: resolving, connecting, TLS, and bytes in and out. It knows nothing of HTTP.
#pragma once

#include "net/client.hpp"

#include <unordered_map>

struct ssl_st;
struct ssl_ctx_st;

namespace kvatlas::http {

/// What the links of one client share.
class Dialer {
 public:
  /// Throws std::invalid_argument if the CA file cannot be used.
  Dialer(EventLoop& loop, ClientOptions options);
  ~Dialer();

  EventLoop& loop() const { return loop_; }
  const ClientOptions& options() const { return options_; }
  ssl_ctx_st* tls_context();

  struct Resolved {
    std::vector<std::string> addresses;
    std::string failure;
  };
  /// Looks a name up on another thread, and remembers the answer for a few seconds. `done` may run inside the call.
  void resolve(const std::string& host, std::function<void(const Resolved&)> done);

 private:
  struct Name {
    Resolved resolved;
    Time expiry;
    std::vector<std::function<void(const Resolved&)>> waiting;
  };
  using Names = std::unordered_map<std::string, Name>;

  EventLoop& loop_;
  ClientOptions options_;
  ssl_ctx_st* tls_context_ = nullptr;
  std::shared_ptr<Names> names_ = std::make_shared<Names>();
};

class Link : public std::enable_shared_from_this<Link> {
 public:
  /// Whoever has the link at the moment. It is called from the loop only, and may drop the link.
  class User {
   public:
    /// `ready` holds Watch::Interest bits. A new link reports `writable` once it is connected.
    virtual void on_ready(Link& link, unsigned ready) = 0;
    virtual void on_connect_failure(const std::string& /*reason*/) {}

   protected:
    ~User() = default;
  };

  Link(Dialer& dialer, Url url);
  ~Link();

  void connect();
  void close();
  void want(unsigned interest);

  static constexpr std::ptrdiff_t closed = -1;
  /// Each returns the number of bytes, 0 if it would have to wait, or `closed`. With TLS, `space` must hold a whole
  /// record of 16 KiB, so that nothing stays behind where the loop cannot see it.
  std::ptrdiff_t read(std::span<char> space);
  std::ptrdiff_t write(std::string_view first, std::string_view second);
  /// Why it is `closed`; empty after an orderly close.
  const std::string& failure() const { return failure_; }

  const Url& url() const { return url_; }
  /// After an orderly close: whether the server closed before all that was written had reached it.
  bool closed_before_delivery() const;

  User* user = nullptr;
  /// Limits the time to connect, and afterwards the time in the pool.
  Timer timer;

 private:
  enum class State { connecting, handshaking, connected };

  void on_ready(unsigned ready);
  void try_next_address();
  void on_tcp_result();
  void handshake();
  void on_connected();
  void fail_to_connect(const std::string& reason);
  std::ptrdiff_t tls_result(int result);

  Dialer& dialer_;
  Url url_;
  Watch watch_;
  State state_ = State::connecting;
  /// Those yet to be tried, last first.
  std::vector<std::string> addresses_;
  ssl_st* tls_ = nullptr;
  std::string failure_;
};

}  // namespace kvatlas::http
