// Receives every topic of engines' PUB sockets. It dials one engine, and again whenever the link breaks, or it binds an
// endpoint that any number of them dial. It is not thread-safe, and no call blocks.
#pragma once

#include <memory>
#include <string>

#include "transport/zmq/socket_turns.hpp"
#include "transport/zmq/zmq_message.hpp"

namespace kvatlas {

class ZmqSubscriber {
 public:
  /// None of these may destroy the subscriber.
  struct Listener {
    ZmqHandler message;
    /// Follows the messages that were read together.
    std::function<void()> end_of_turn;
    /// Follows the last message of a publisher whose connection has ended.
    std::function<void(int peer)> lost;
  };

  /// It reads during the turns. Throws std::invalid_argument for a malformed endpoint, and std::runtime_error if it
  /// cannot be bound.
  ZmqSubscriber(const std::string& endpoint, bool bind, SocketTurns& turns, Listener listener);
  ~ZmqSubscriber();

  /// Dials, and ends handshakes that take too long. Call it a few times a second.
  void watch();
  bool connected() const;
  /// Why nothing is connected, with the remedy; empty while something is.
  std::string problem() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
