// Tells whether an engine's reply is a failure. The status does not always say so: an engine sends the 200 of a stream
// before it has computed anything, and reports a later failure as an event.
#pragma once

#include <optional>

#include "routing/failure.hpp"

namespace kvatlas {

class ReplyJudge {
 public:
  ReplyJudge(int status, bool is_stream) : status_(status), is_stream_(is_stream) {}

  /// Takes the next piece of the body. The pieces may be cut anywhere.
  void feed(std::string_view piece, bool last);

  /// Whether enough has come to tell how the reply begins. Until then, hold the pieces back: they are only a stream's
  /// opening events, such as `response.created`, and another worker can still take the request.
  bool has_begun() const { return has_begun_; }
  /// Whether the engine has produced output, so that its prefill is over.
  bool has_output() const { return has_output_; }
  /// Set if the reply begins with a failure, and after the last piece also if it ends with one.
  const std::optional<Failure>& failure() const { return failure_; }
  bool is_stream() const { return is_stream_; }

 private:
  void read_events(bool last);

  int status_;
  bool is_stream_;
  bool has_begun_ = false;
  bool has_output_ = false;
  std::optional<Failure> failure_;
  std::size_t bytes_ = 0;
  /// Before the first output, what has not been judged yet. After it, the stream's latest bytes.
  std::string text_;
};

/// The same for a whole reply.
std::optional<Failure> judge_reply(int status, bool is_stream, std::string_view body);

}  // namespace kvatlas
