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
void append_part(dom::element part, std::vector<Token>& tokens) {
  std::string_view words;
  if (part["text"].get(words) == simdjson::SUCCESS) return append_tokens(words, tokens);
  if (!part.is_object()) return append_tokens(simdjson::minify(part), tokens);
  for (const auto [name, value] : part.get_object()) {
    if (name != "cache_control") append_tokens(simdjson::minify(value), tokens);
  }
}

void append_content(dom::element content, std::vector<Token>& tokens) {
  if (content.is_string()) return append_tokens(content.get_string(), tokens);
  if (!content.is_array()) return append_tokens(simdjson::minify(content), tokens);
  for (const dom::element part : content.get_array()) append_part(part, tokens);
}

void append_turn(std::string_view role, dom::element content, std::vector<Token>& tokens) {
  begin_turn(role, tokens);
  append_content(content, tokens);
  end_turn(tokens);
}

/// As vLLM does, this leaves out the line with which Claude Code starts each request.
void append_system(dom::element system, std::vector<Token>& tokens) {
  if (!system.is_array()) return append_turn("system", system, tokens);
  begin_turn("system", tokens);
  for (const dom::element part : system.get_array()) {
    std::string_view words;
    const bool is_text = part["text"].get(words) == simdjson::SUCCESS;
    if (!is_text || !words.starts_with("x-anthropic-billing-header")) append_part(part, tokens);
  }
  end_turn(tokens);
}

void append_message(dom::element element, Api kind, std::vector<Token>& tokens) {
  dom::object message;
  const bool is_object = element.get(message) == simdjson::SUCCESS;
  // In the responses API, calls and their results are items without a role.
  const std::string_view role = !is_object ? "" : text(message, "role");
  const std::string_view speaker = is_object && role.empty() && kind == Api::responses ? text(message, "type") : role;
  if (speaker.empty()) throw RequestError(400, "each message must be an object with a role");
  begin_turn(speaker, tokens);
  for (const char* name : {"content", "tool_calls", "arguments", "output"}) {
    if (const auto content = field<dom::element>(message, name, "")) append_content(*content, tokens);
  }
  end_turn(tokens);
}

void append_chat(dom::object root, dom::element messages, Api kind, std::vector<Token>& tokens) {
  if (const auto tools = field<dom::element>(root, "tools", "")) append_turn("tools", *tools, tokens);
  if (kind == Api::messages || kind == Api::responses) {
    const auto system = field<dom::element>(root, kind == Api::messages ? "system" : "instructions", "");
    if (system) append_system(*system, tokens);
  }
  if (kind == Api::responses && messages.is_string()) {
    append_turn("user", messages, tokens);
  } else {
    if (!messages.is_array()) throw RequestError(400, "messages must be an array");
    if (messages.get_array().size() == 0) throw RequestError(400, "messages must not be empty");
    for (const dom::element message : messages.get_array()) append_message(message, kind, tokens);
  }
  if (truth(root, "continue_final_message")) {
    tokens.pop_back();
  } else if (truth(root, "add_generation_prompt", true)) {
    begin_turn("assistant", tokens);
  }
}

std::vector<Token> read_prompt(dom::object root, Api kind) {
  const char* messages_key = kind == Api::responses ? "input" : "messages";
  const char* prompt_key = kind == Api::generate ? "token_ids" : "prompt";
  const bool takes_messages = kind != Api::completion && kind != Api::generate;
  const bool takes_prompt = !takes_messages || kind == Api::tokenize;
  std::vector<Token> tokens;
  if (const auto messages = field<dom::element>(root, messages_key, ""); messages && takes_messages) {
    append_chat(root, *messages, kind, tokens);
  } else if (const auto prompt = field<dom::element>(root, prompt_key, ""); prompt && takes_prompt) {
    append_prompt(*prompt, tokens);
  } else {
    throw RequestError(400, fmt::format("{} is missing", takes_prompt ? prompt_key : messages_key));
  }
  return tokens;
}

}  // namespace

Request read_request(std::string_view body, Api kind) {
  thread_local dom::parser parser;
  dom::object root;
  if (const auto error = parser.parse(body.data(), body.size(), false).get(root)) {
    throw RequestError(400, fmt::format("the body is not a JSON object: {}", simdjson::error_message(error)));
  }
  Request request{std::string(text(root, "model")), std::string(text(root, "cache_salt")), read_prompt(root, kind)};
  if (kind == Api::tokenize) return request;

  if (request.prompt.empty()) throw RequestError(400, "prompt must not be empty");
  const std::string range = fmt::format("an integer from 1 to {}", max_output_tokens);
  const dom::object sampling = field<dom::object>(root, "sampling_params", "an object").value_or(root);
  for (const char* name : {"max_tokens", "max_completion_tokens", "max_output_tokens"}) {
    const std::uint64_t count = field<std::uint64_t>(sampling, name, range).value_or(request.max_tokens);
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
