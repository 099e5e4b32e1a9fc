// The server's side of TLS on one connection. It only turns bytes into other bytes, so the connection waits, buffers
// and keeps its deadlines just as it does without TLS.
#pragma once

#include <span>

#include "net/tls.hpp"

struct ssl_st;

namespace kvatlas::http {

class TlsSession {
 public:
  explicit TlsSession(const TlsMaterial& material);

  /// Whether a client's first bytes are those of a handshake.
  static bool is_greeting(std::string_view bytes) { return bytes.starts_with('\x16'); }

  /// Takes bytes that the client has sent.
  void receive(std::string_view encrypted);
  /// Decrypts as much of them as fits, and returns how much that is. The handshake also advances here.
  std::size_t read(std::span<char> space);
  /// Whether read() may have something to give.
  bool has_input() const;
  /// The client has said goodbye, or has broken the protocol.
  bool has_ended() const { return has_ended_; }
  bool has_client_certificate() const;

  void write(std::string_view data);
  /// Tells the client that nothing has been cut off.
  void say_goodbye();
  /// What the calls above have left to be sent.
  std::string take_output() { return std::move(output_); }

 private:
  void collect_output();

  std::unique_ptr<ssl_st, void (*)(ssl_st*)> ssl_;
  std::string output_;
  bool has_ended_ = false;
};

}  // namespace kvatlas::http
