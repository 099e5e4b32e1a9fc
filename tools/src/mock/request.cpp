#include "request.hpp"

#include <fmt/core.h>
#include <simdjson.h>

#include <limits>
#include <optional>

#include "base/request_error.hpp"
#include "vocabulary.hpp"

namespace kvatlas::mock {
namespace {

namespace dom = simdjson::dom;

constexpr std::uint64_t max_output_tokens = 10'000'000;

/// A null counts as absent.
template <typename T>
std::optional<T> field(dom::object object, std::string_view name, std::string_view expected) {
  dom::element element;
  if (object[name].get(element) != simdjson::SUCCESS || element.is_null()) return std::nullopt;
  T value{};
  if (object[name].get(value) != simdjson::SUCCESS)
    throw RequestError(400, fmt::format("{} must be {}", name, expected));
  return value;
}

std::string_view text(dom::object object, std::string_view name) {
  return field<std::string_view>(object, name, "a string").value_or("");
}

bool truth(dom::object object, std::string_view name, bool fallback = false) {
  return field<bool>(object, name, "true or false").value_or(fallback);
}

void append_prompt(dom::element prompt, std::vector<Token>& tokens) {
  if (prompt.is_array() && prompt.get_array().size() == 1 && !prompt.at(0).is_number()) prompt = prompt.at(0);
  if (prompt.is_string()) return append_tokens(prompt.get_string(), tokens);
  dom::array ids;
  if (prompt.get(ids) != simdjson::SUCCESS) throw RequestError(400, "prompt must be a string or an array of token ids");
  tokens.reserve(ids.size());
  for (const dom::element element : ids) {
    std::uint64_t id = 0;
    if (element.get(id) != simdjson::SUCCESS || id > std::numeric_limits<Token>::max()) {
      throw RequestError(400, element.is_string() || element.is_array()
                                  ? "the mock engine takes one prompt in a request"
                                  : fmt::format("prompt[{}] must be an integer from 0 to 4294967295", tokens.size()));
    }
    tokens.push_back(static_cast<Token>(id));
  }
}

/// Whatever is not text, such as an image or a tool's schema, is shown to the model as JSON.
void append_content(dom::element content, std::vector<Token>& tokens) {
  if (content.is_string()) return append_tokens(content.get_string(), tokens);
  if (!content.is_array()) return append_tokens(simdjson::minify(content), tokens);
  for (const dom::element part : content.get_array()) {
    std::string_view words;
    append_tokens(part["text"].get(words) == simdjson::SUCCESS ? words : simdjson::minify(part), tokens);
  }
}

void append_chat(dom::object root, dom::array messages, std::vector<Token>& tokens) {
  if (messages.size() == 0) throw RequestError(400, "messages must not be empty");
  if (const auto tools = field<dom::element>(root, "tools", "")) {
    begin_turn("tools", tokens);
    append_content(*tools, tokens);
    end_turn(tokens);
  }
  for (const dom::element element : messages) {
    dom::object message;
    if (element.get(message) != simdjson::SUCCESS || text(message, "role").empty()) {
      throw RequestError(400, "each message must be an object with a role");
    }
    begin_turn(text(message, "role"), tokens);
    for (const char* name : {"content", "tool_calls"}) {
      if (const auto content = field<dom::element>(message, name, "")) append_content(*content, tokens);
    }
    end_turn(tokens);
  }
  if (truth(root, "continue_final_message")) {
    tokens.pop_back();
  } else if (truth(root, "add_generation_prompt", true)) {
    begin_turn("assistant", tokens);
  }
}

}  // namespace

Request read_request(std::string_view body, Api kind) {
  thread_local dom::parser parser;
  dom::object root;
  if (const auto error = parser.parse(body.data(), body.size(), false).get(root)) {
    throw RequestError(400, fmt::format("the body is not a JSON object: {}", simdjson::error_message(error)));
  }
  Request request{std::string(text(root, "model")), std::string(text(root, "cache_salt"))};
  const auto messages = kind == Api::completion ? std::nullopt : field<dom::array>(root, "messages", "an array");
  const auto prompt = kind == Api::chat ? std::nullopt : field<dom::element>(root, "prompt", "");
  if (messages) {
    append_chat(root, *messages, request.prompt);
  } else if (prompt) {
    append_prompt(*prompt, request.prompt);
  } else {
    throw RequestError(400, kind == Api::chat ? "messages is missing" : "prompt is missing");
  }
  if (kind == Api::tokenize) return request;

  if (request.prompt.empty()) throw RequestError(400, "prompt must not be empty");
  const std::string range = fmt::format("an integer from 1 to {}", max_output_tokens);
  for (const char* name : {"max_tokens", "max_completion_tokens"}) {
    const std::uint64_t count = field<std::uint64_t>(root, name, range).value_or(request.max_tokens);
    if (count < 1 || count > max_output_tokens) throw RequestError(400, fmt::format("{} must be {}", name, range));
    request.max_tokens = static_cast<std::uint32_t>(count);
  }
  request.stream = truth(root, "stream");
  request.return_token_ids = truth(root, "return_token_ids");
  const auto stream_options = field<dom::object>(root, "stream_options", "an object");
  request.include_usage = stream_options && truth(*stream_options, "include_usage");
  return request;
}

}  // namespace kvatlas::mock
