#include "routing/openai/inference_request.hpp"

#include <fmt/core.h>
#include <simdjson.h>

#include <algorithm>
#include <limits>

#include "base/json_text.hpp"
#include "base/request_error.hpp"
#include "base/text.hpp"
#include "events/block_hashing.hpp"
#include "indexer/query/token_scan.hpp"

namespace kvatlas {
namespace {

namespace json = simdjson::ondemand;
using json::json_type;

/// A thread keeps its buffers for the next body, unless this one was larger.
constexpr std::size_t max_kept_bytes = std::size_t{4} << 20;

/// What vLLM's and SGLang's /tokenize read, beside the model and the prompt.
constexpr std::string_view template_keys[] = {"messages",
                                              "tools",
                                              "tool_choice",
                                              "documents",
                                              "add_generation_prompt",
                                              "continue_final_message",
                                              "add_special_tokens",
                                              "chat_template",
                                              "chat_template_kwargs",
                                              "reasoning_effort",
                                              "response_format"};
/// Members that come before the conversation in the engine's prompt, wherever they are in the body.
constexpr std::string_view preamble_keys[] = {"system", "instructions", "tools", "documents"};
constexpr std::string_view media_keys[] = {"image_url", "image",     "image_embeds", "input_audio", "audio_url",
                                           "video_url", "file_data", "audio_embeds", "file",        "source"};
/// Clients write these differently from turn to turn for the same prompt.
constexpr std::string_view unrendered_keys[] = {"type", "role", "cache_control", "id", "status"};

bool among(std::span<const std::string_view> keys, std::string_view key) { return std::ranges::count(keys, key) > 0; }

std::string_view text_between(const char* begin, const char* end) {
  const std::string_view text(begin, end);
  return text.substr(0, text.find_last_not_of(" \t\r\n") + 1);
}

struct Workspace {
  json::parser parser;
  std::vector<Token> tokens;
};

/// One body, parsed with the thread's buffers.
class Document {
 public:
  explicit Document(std::string_view body) : body_(without_byte_order_mark(body)) {
    document_ = workspace_.parser.iterate(body_.data(), body_.size(), body_.size() + json_padding);
  }
  ~Document() {
    if (body_.size() > max_kept_bytes) workspace_ = Workspace();
  }

  json::object root() { return document_.get_object(); }
  /// Where the next thing to read starts; null after the last.
  const char* location() {
    const char* place = nullptr;
    return document_.current_location().get(place) == simdjson::SUCCESS && place < end() ? place : nullptr;
  }
  const char* end() const { return body_.data() + body_.size(); }

  /// Reads an array of token ids. It may leave the array for the parser to skip.
  std::span<const Token> tokens(json::value array, std::string_view name) {
    const char* first = array.raw_json_token().data() + 1;
    const std::string_view rest(first, end());
    std::vector<Token>& tokens = workspace_.tokens;
    tokens.resize(std::max(tokens.size(), api::token_scan_room(rest.size())));
    if (const auto scan = api::scan_tokens(rest, tokens.data())) return {tokens.data(), scan->count};
    std::size_t count = 0;
    for (json::value element : array.get_array()) {
      std::uint64_t id = 0;
      if (element.get(id) != simdjson::SUCCESS || id > std::numeric_limits<Token>::max()) {
        throw RequestError(400, fmt::format("{}[{}] must be a token id: an integer from 0 to 4294967295", name, count));
      }
      tokens[count++] = static_cast<Token>(id);
    }
    return {tokens.data(), count};
  }

 private:
  static Workspace& of_this_thread() {
    thread_local Workspace workspace;
    return workspace;
  }

  std::string_view body_;
  Workspace& workspace_ = of_this_thread();
  json::document document_;
};

class Reader {
 public:
  explicit Reader(std::string_view body) : document_(body) {}

  InferenceRequest read() {
    for (json::field field : document_.root()) {
      const char* start = field.key().raw() - 1;
      const std::string_view key = field.unescaped_key();
      // The parser moves past a scalar only on its way to the next member.
      const std::string_view token = field.value().raw_json_token();
      const bool is_scalar = !token.starts_with('[') && !token.starts_with('{');
      read_member(key, field.value());
      if (!among(template_keys, key)) continue;
      const char* end = is_scalar ? token.data() + token.size() : document_.location();
      request_.template_members.push_back(text_between(start, end == nullptr ? document_.end() : end));
    }
    if (document_.location() != nullptr) throw simdjson::simdjson_error(simdjson::TRAILING_CONTENT);
    request_.text.insert(0, preamble_);
    return std::move(request_);
  }

 private:
  static std::string_view token_of(json::value& value) {
    const std::string_view token = value.raw_json_token();
    return text_between(token.data(), token.data() + token.size());
  }

  static std::string text_of(json::value& value, std::string_view key) {
    std::string_view text;
    if (token_of(value) != "null" && value.get(text) != simdjson::SUCCESS) {
      throw RequestError(400, fmt::format("{} must be a string", key));
    }
    return std::string(text);
  }

  /// The first character of an array's first element; 0 for any other value.
  char first_inside(json::value& value) {
    const std::string_view token = value.raw_json_token();
    return token.starts_with('[') ? token.data()[token.size()] : '\0';
  }

  static bool starts_number(char first) { return first == '-' || (first >= '0' && first <= '9'); }
  bool holds_numbers(json::value& value) { return starts_number(first_inside(value)); }

  void read_member(std::string_view key, json::value value) {
    if (key == "model") {
      request_.model = text_of(value, key);
    } else if (key == "cache_salt") {
      request_.salt_json = token_of(value);
      request_.cache_salt = text_of(value, key);
    } else if (key == "previous_response_id") {
      request_.previous_response_id = text_of(value, key);
    } else if (key == "prompt" || key == "input") {
      read_prompts(key, value);
    } else if (key.ends_with("token_ids") && holds_numbers(value)) {
      document_.tokens(value, key);
    } else if (key == "messages") {
      request_.has_messages = true;
      in_conversation_ = true;
      walk(value, 2, &request_.text);
      in_conversation_ = false;
    } else {
      walk(value, 2, among(preamble_keys, key) ? &preamble_ : nullptr);
    }
  }

  void read_prompts(std::string_view key, json::value value) {
    const char first = first_inside(value);
    if (first != '[' && first != '"') return read_prompt(key, value, true);
    std::size_t count = 0;
    for (json::value prompt : value.get_array()) {
      if (starts_number(*prompt.raw_json_token().data())) {
        throw RequestError(400, fmt::format("{}[{}] is a number in a list of prompts", key, count));
      }
      read_prompt(key, prompt, count++ == 0);
    }
    request_.is_batch = count > 1;
  }

  void read_prompt(std::string_view key, json::value value, bool is_first) {
    if (holds_numbers(value)) {
      const auto tokens = document_.tokens(value, key);
      if (is_first) request_.tokens.assign(tokens.begin(), tokens.end());
      return;
    }
    if (is_first && key == "prompt" && value.type() == json_type::string) request_.text_prompt = token_of(value);
    in_conversation_ = true;
    walk(value, 2, is_first ? &request_.text : nullptr);
    in_conversation_ = false;
  }

  /// Consumes a value, checking its structure, and appends its strings to `text` if that is given.
  void walk(json::value value, int depth, std::string* text) {
    const char first = *value.raw_json_token().data();
    if ((first == '[' || first == '{') && depth > max_body_depth) {
      throw RequestError(400, fmt::format("the body is nested more than {} deep", max_body_depth));
    }
    if (first == '[') {
      for (json::value element : value.get_array()) walk(element, depth + 1, text);
    } else if (first == '{') {
      for (json::field field : value.get_object()) walk_member(field, depth + 1, text);
    } else if (first == '"' && text != nullptr) {
      const std::string_view token = token_of(value);
      text->append(token.substr(1, token.size() - 2));
    }
  }

  void walk_member(json::field& field, int depth, std::string* text) {
    if (text == nullptr) return walk(field.value(), depth, nullptr);
    const char* raw = field.key().raw();
    const std::string_view key(raw, std::find(raw, document_.end(), '"'));
    if (in_conversation_ && among(media_keys, key) && token_of(field.value()) != "null") {
      request_.has_media = true;
      std::string media;
      walk(field.value(), depth, &media);
      *text += fmt::format("{:016x}", hash_bytes(media));
    } else {
      walk(field.value(), depth, among(unrendered_keys, key) ? nullptr : text);
    }
  }

  Document document_;
  InferenceRequest request_;
  std::string preamble_;
  bool in_conversation_ = false;
};

}  // namespace

std::string InferenceRequest::tokenize_body() const {
  std::string body = "{";
  body.reserve(text.size() + 1024);
  if (!model.empty()) body.append("\"model\":").append(json_string(model)).append(",");
  if (!has_messages) body.append("\"prompt\":").append(text_prompt).append(",");
  for (const std::string_view member : template_members) body.append(member).append(",");
  body.back() = '}';
  return body;
}

InferenceRequest read_inference_request(std::string_view body) {
  try {
    return Reader(body).read();
  } catch (const simdjson::simdjson_error& error) {
    if (error.error() == simdjson::INCORRECT_TYPE || error.error() == simdjson::EMPTY) {
      throw RequestError(400, "the body must be a JSON object");
    }
    throw RequestError(400, fmt::format("the body is not valid JSON: {}", error.what()));
  }
}

std::string with_cache_salt(std::string_view body, const InferenceRequest& request, std::string_view salt) {
  std::string changed(body);
  if (!request.salt_json.empty()) {
    const auto place = static_cast<std::size_t>(request.salt_json.data() - body.data());
    return changed.replace(place, request.salt_json.size(), json_string(salt));
  }
  const std::size_t close = body.rfind('}');
  const bool is_empty = body[body.find_last_not_of(" \t\r\n", close - 1)] == '{';
  return changed.insert(close, fmt::format(R"({}"cache_salt":{})", is_empty ? "" : ",", json_string(salt)));
}

std::string_view form_model(std::string_view body) {
  const std::size_t value = body.find("\r\n\r\n", body.find("form-data; name=\"model\""));
  if (value == std::string_view::npos) return {};
  body.remove_prefix(value + 4);
  return body.substr(0, body.find("\r\n"));
}

std::vector<Token> read_tokenize_reply(std::string_view body) {
  try {
    Document document(body);
    const auto tokens = document.tokens(document.root().find_field("tokens"), "tokens");
    return {tokens.begin(), tokens.end()};
  } catch (const simdjson::simdjson_error&) {
    throw std::runtime_error("its reply has no array `tokens`");
  }
}

}  // namespace kvatlas
