// Writes one completion as vLLM does, whole or as server-sent events.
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

  http::Exchange& exchange_;
  const Request& request_;
  bool is_chat_;
  /// The members that open every object.
  std::string opening_;
  std::size_t words_ = 0;
  /// Events that wait to be sent, or the text of a whole reply.
  std::string pending_;
  std::vector<Token> token_ids_;
};

}  // namespace kvatlas::mock
