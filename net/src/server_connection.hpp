// The server's side of one connection. It reads a request, runs the handler, sends the reply, and starts again.
#pragma once

#include <atomic>
#include <unordered_set>

#include "asio.hpp"
#include "net/server.hpp"
#include "parser.hpp"
#include "tls_session.hpp"

namespace kvatlas::http {

class ServerConnection;

/// Shared by all loops.
struct ServerCounters {
  std::atomic<std::uint64_t> connections = 0;
  std::atomic<std::uint64_t> refused_connections = 0;
  std::atomic<std::uint64_t> refused_requests = 0;
  std::atomic<std::uint64_t> slow_clients = 0;
};

/// The part of a server that lives on one loop.
struct ServerShard {
  EventLoop& loop;
  const ServerOptions& options;
  const Handler& handler;
  ServerCounters& counters;
  bool draining = false;
  std::unordered_set<ServerConnection*> connections;
  TaskGroup tasks{loop};
  Timer sweep_timer{loop};
};

class ServerConnection final : Exchange {
 public:
  /// A connection that is not `admitted` only gets a 503.
  ServerConnection(ServerShard& shard, Socket socket, bool admitted);
  ~ServerConnection();

  /// Ends when the connection does.
  Task<> serve();

  void enforce_deadline(Time now);
  /// Lets a connection that serves no request notice that the server is draining.
  void wake_if_idle();
  /// Since when it has been waiting for a request; nothing if it is busy or cannot make room for another.
  std::optional<Time> idle_since() const;
  /// Whether bytes have arrived that it has not read yet.
  bool has_input() const;
  /// Ends an idle connection. A request that has already arrived on it is served first.
  void give_way();
  void close();

 private:
  enum class Phase { idle, reading, serving, lingering };
  struct Free {
    void operator()(char* bytes) const { std::free(bytes); }
  };

  /// All that belongs to one request.
  struct Turn {
    std::string head_text;
    Head head;
    Request request;
    std::unique_ptr<char, Free> body;
    std::size_t body_size = 0;
    /// Part of the request has not been read.
    bool unread = true;
    std::stop_source hang_up{std::nostopstate};
    /// Set while the client is watched for a hang-up. The socket's callback may come later than that.
    std::shared_ptr<ServerConnection*> watcher;

    int status = 0;
    /// Kept until it leaves with the first piece of the body.
    std::string reply_head;
    bool keep_alive = false;
    bool chunked_reply = false;
    bool omit_body = false;
    bool ended = false;
  };

  // Reading, in server_connection.cpp.
  Task<bool> await_request();
  Task<> serve_request();
  Task<> read_head();
  Task<> read_body();
  Task<> linger();
  Task<> receive_input(std::size_t most);
  void resize_body(std::size_t capacity);
  void count_body_bytes(std::size_t size);
  void refuse(int status, std::string_view message);
  const ServerLimits& limits() const { return shard_.options.limits; }

  // The Exchange, in server_reply.cpp.
  const Request& request() const override { return turn_.request; }
  EventLoop& loop() const override { return shard_.loop; }
  int status() const override { return turn_.status; }
  void begin(int status, std::string_view content_type, Headers headers,
             std::optional<std::uint64_t> content_length) override;
  bool write(std::string_view data) override { return send_body(data, false); }
  void end(std::string_view last_data) override;
  void count_memory(std::size_t bytes) override { memory_.add_needed(bytes); }
  void release_body() override;
  bool send_body(std::string_view data, bool last);

  // The socket and TLS, in server_transport.cpp.
  using Parts = std::array<std::string_view, 4>;
  Task<std::size_t> receive(std::span<char> space);
  std::size_t receive_encrypted(std::span<char> space, ErrorCode& error);
  std::stop_token hang_up() override;
  void watch_for_hang_up();
  void look_for_goodbye();
  bool send(const Parts& parts);
  bool send_as_is(const Parts& parts);
  Task<bool> flush() override;
  Task<> say_goodbye();

  ServerShard& shard_;
  Socket socket_;
  std::optional<TlsSession> tls_;
  bool has_greeted_ = false;
  const bool admitted_;
  Parser parser_{Parser::Kind::request};
  Phase phase_ = Phase::idle;
  /// When the client has taken too long over what the connection waits for.
  Time deadline_;
  bool timed_out_ = false;
  Time idle_since_ = Clock::now();
  bool giving_way_ = false;
  /// Received and not yet consumed.
  std::string input_;
  /// Written and not yet taken by the socket.
  std::string output_;
  Turn turn_;
  BufferBudget::Share memory_{*shard_.options.buffers};
};

}  // namespace kvatlas::http
