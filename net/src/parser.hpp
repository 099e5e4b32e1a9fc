// Beast's HTTP/1 parser behind a small interface, so that only one source compiles it.
#pragma once

#include "net/message.hpp"

#include <memory>
#include <stdexcept>

namespace kvatlas::http {

class ParseError : public std::runtime_error {
 public:
  using runtime_error::runtime_error;
};

/// The size of the head that starts `text`, or 0 while it is incomplete. The first `searched` bytes are known not to
/// hold its end.
std::size_t head_size(std::string_view text, std::size_t searched = 0);

std::string_view reason_phrase(int status);

/// Parses one message after another. Its methods throw ParseError.
class Parser {
 public:
  enum class Kind { request, reply };
  /// A chunk's size line, or the trailers, may leave this much unconsumed.
  static constexpr std::size_t max_framing_bytes = 8192;

  explicit Parser(Kind kind);
  ~Parser();

  /// Starts a message. `text` is a whole head.
  Head parse_head(std::string_view text);

  struct Progress {
    std::size_t consumed = 0;
    /// Lies within the bytes that were consumed.
    std::string_view payload;
  };
  /// Takes the framing out of the next bytes of the body, in place. What it does not consume must be given again.
  Progress parse_body(std::span<char> bytes);

  bool done() const;
  /// Whether the body ends when the connection closes.
  bool ends_at_close() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas::http
