// The subscriber's side of one connection to a ZMQ publisher: ZMTP 3 without security (RFC 23 and RFC 37). It does no
// I/O. docs/design.md says why libzmq does not do this.
#pragma once

#include <string>

#include "transport/zmq/zmq_message.hpp"

namespace kvatlas {

class ZmtpSession {
 public:
  ZmtpSession();

  /// Takes the next bytes, and handles each message that they complete. Throws DecodeError if the peer is no publisher
  /// or a message is too large. The session is then of no further use.
  void receive(std::string_view bytes, const ZmqHandler& handle);
  /// Whether the peer has shown that it is a publisher.
  bool is_greeted() const { return stage_ == Stage::messages; }

  /// What is to be sent to the peer. The caller erases what it has sent.
  std::string output;

 private:
  enum class Stage : std::uint8_t { greeting, ready, messages };

  // Each returns how many bytes it has used, which is 0 if it needs more.
  std::size_t take_greeting(std::string_view bytes);
  std::size_t take_frames(std::string_view bytes, const ZmqHandler& handle);
  void take_command(std::string_view body);

  Stage stage_ = Stage::greeting;
  /// The start of a message whose rest has not come.
  std::string partial_;
};

}  // namespace kvatlas
