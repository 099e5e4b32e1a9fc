// Writes one reply as vLLM does in each of its APIs, whole or as server-sent events.
#pragma once

#include "net/server.hpp"
#include "request.hpp"
#include "vocabulary.hpp"

namespace kvatlas::mock {

class Reply {
 public:
  /// The request must outlive it.
  Reply(http::Exchange& exchange, const Request& request, Api kind, std::uint64_t serial);

  void add(const Word& word);
  /// Sends a stream's new words. False asks the caller to flush the exchange.
  bool flush();
  void finish(std::size_t cached_tokens);

 private:
  void add_event(std::string_view choice);
  void add_named_event(std::string_view type, std::string_view members);
  void add_choice(const Word& word);
  void add_message_delta(const Word& word);
  void finish_completion(std::size_t cached_tokens);
  void finish_message(std::size_t cached_tokens);
  void finish_response(std::size_t cached_tokens);

  http::Exchange& exchange_;
  const Request& request_;
  Api kind_;
  /// The members that open every object.
  std::string opening_;
  std::size_t words_ = 0;
  /// Events that wait to be sent.
  std::string pending_;
  /// The words so far, if the reply's end has to hold them all.
  std::string text_;
  std::vector<Token> token_ids_;
};

}  // namespace kvatlas::mock
