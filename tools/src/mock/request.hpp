// A request to the mock engine, in any of its APIs.
#pragma once

#include <kvatlas/events/types.hpp>

#include <string>
#include <vector>

namespace kvatlas::mock {

enum class Api { completion, chat, messages, responses, generate, tokenize };

struct Request {
  /// Empty if it names none.
  std::string model;
  std::string cache_salt;
  std::vector<Token> prompt;
  std::uint32_t max_tokens = 16;
  bool stream = false;
  bool include_usage = false;
  bool return_token_ids = false;
};

/// `body` must be followed by 64 readable bytes. Throws RequestError.
Request read_request(std::string_view body, Api kind);

}  // namespace kvatlas::mock
