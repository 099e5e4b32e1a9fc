// The server's side of one connection: it reads a request, hands it over, sends the reply, and starts again.
#pragma once

#include "net/server.hpp"
#include "parser.hpp"

#include <atomic>
#include <unordered_map>

namespace kvatlas::http {

class ServerConnection;
class ServerExchange;

/// Shared by all loops. Exchanges that outlive the server still refer to it.
struct ServerCounters {
  std::atomic<std::uint64_t> connections = 0;
  std::atomic<std::uint64_t> buffered_bytes = 0;
  std::atomic<std::uint64_t> refused_connections = 0;
  std::atomic<std::uint64_t> refused_requests = 0;
  std::atomic<std::uint64_t> slow_clients = 0;
};

/// The part of a server that lives on one loop.
struct ServerShard {
  EventLoop& loop;
  const ServerOptions& options;
  const Handler& handler;
  std::shared_ptr<ServerCounters> counters;
  bool draining = false;
  std::unordered_map<ServerConnection*, std::unique_ptr<ServerConnection>> connections;
  Timer sweep_timer{loop};
};

class ServerConnection {
 public:
  /// A connection that is not `admitted` only gets a 503.
  ServerConnection(ServerShard& shard, int fd, bool admitted);
  ~ServerConnection();

  void enforce_deadline();
  void close_if_idle();
  /// Closes the socket now. The hang-up notice and the destruction follow from the loop.
  void close();

 private:
  friend ServerExchange;

  enum class State {
    idle,
    reading_head,
    reading_body,
    serving,
    /// The reply has ended, but not all of it has left.
    flushing,
    /// Input is discarded until the client closes: closing first would reset the connection and lose the reply.
    lingering,
    closed,
  };

  void on_ready(unsigned ready);
  void receive();
  std::size_t receive_into(std::span<char> space);
  void consume_input();
  bool consume_head();
  bool consume_body();
  bool count_body_bytes(std::size_t size);
  void call(const std::function<void()>& handler);
  void dispatch();
  void refuse(int status, std::string_view message);
  void refuse_large_body();

  bool send(std::initializer_list<std::string_view> parts);
  void flush();
  void on_reply_ended();
  void await_next_request();
  void update_interest();
  bool keeps_alive() const { return keep_alive_ && !body_pending_ && !shard_.draining; }

  ServerShard& shard_;
  Watch watch_;
  Timer later_;
  Parser parser_{Parser::Kind::request};
  State state_ = State::idle;
  bool admitted_;
  bool keep_alive_ = false;
  /// Part of the request has not been read.
  bool body_pending_ = false;
  bool consuming_ = false;
  Time deadline_;
  std::shared_ptr<ServerExchange> exchange_;
  /// Received and not yet consumed.
  std::string input_;
  std::size_t searched_ = 0;
  /// What the socket has not taken, from `output_sent_` on.
  std::string output_;
  std::size_t output_sent_ = 0;
};

}  // namespace kvatlas::http
