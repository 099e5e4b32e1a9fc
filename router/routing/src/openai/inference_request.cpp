#include "routing/openai/inference_request.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <span>
#include <utility>

#include "base/json_text.hpp"
#include "base/request_error.hpp"
#include "events/block_hashing.hpp"
#include "routing/openai/form.hpp"

namespace kvatlas {
namespace {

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
constexpr std::string_view output_limit_keys[] = {"max_tokens", "max_completion_tokens", "max_output_tokens"};
/// vLLM copies these objects into a request's extra arguments, which is where its connectors look for their parameters.
constexpr std::string_view extra_argument_keys[] = {"vllm_xargs", "sampling_params", "extra_args"};

bool among(std::span<const std::string_view> keys, std::string_view key) { return std::ranges::count(keys, key) > 0; }

bool is_transfer_field(std::string_view key) {
  return key == "kv_transfer_params" || key == "ec_transfer_params" || key.starts_with("bootstrap_");
}

bool starts_number(char first) { return first == '-' || (first >= '0' && first <= '9'); }

class Reader {
 public:
  Reader(std::string_view body, bool keeps_text)
      : json_(JsonReader::of_body(body, JsonReader::Dialect::python)), keeps_text_(keeps_text) {}

  InferenceRequest read() {
    json_.each_member([this](std::string_view key, const char* start) {
      if (salt_member_.data() != nullptr && salt_member_.empty()) salt_member_ = {salt_member_.data(), start};
      read_member(key, start);
      const auto* known = std::ranges::find(template_keys, key);
      if (known != std::end(template_keys)) template_members_[known - template_keys] = {start, json_.position()};
    });
    json_.finish();
    for (const std::string_view member : template_members_) {
      if (!member.empty()) request_.template_members.push_back(member);
    }
    std::ranges::sort(request_.template_members, {}, [](std::string_view member) { return member.data(); });
    return std::move(request_);
  }

  std::string take_text() { return std::move(text_.insert(0, preamble_)); }

 private:
  void read_member(std::string_view key, const char* start) {
    if (key == "model") {
      request_.model = read_text(key);
    } else if (key == "cache_salt") {
      read_salt(start);
    } else if (key == "lora_path") {
      request_.lora_path = read_first_text();
    } else if (among(output_limit_keys, key)) {
      const std::string_view number = json_.skip();
      std::from_chars(number.data(), number.data() + number.size(), request_.max_output_tokens);
    } else if (key == "previous_response_id") {
      request_.previous_response_id = read_text(key);
    } else if (key == "prompt" || key == "input") {
      read_prompts(key);
    } else if (key.ends_with("token_ids") && starts_number(json_.peek_inside())) {
      check_tokens(key);
    } else if (key == "messages") {
      if (std::exchange(request_.has_messages, true)) text_.clear();
      walk_conversation(&text_);
    } else if (among(preamble_keys, key)) {
      walk(&preamble_);
    } else {
      look_for_transfer(key);
    }
  }

  /// A null gives an empty text.
  std::string read_text(std::string_view key) {
    if (json_.peek() == '"') return json_.string();
    if (json_.skip() != "null") throw RequestError(400, fmt::format("{} must be a string", key));
    return {};
  }

  /// Reads a string, or the first of a list. Any other value gives an empty text, and is left for the engine to judge.
  std::string read_first_text() {
    if (json_.peek() == '"') return json_.string();
    const bool starts_with_text = json_.peek_inside() == '"';
    const std::string_view value = json_.skip();
    return starts_with_text ? JsonReader(value.substr(1), JsonReader::Dialect::python).string() : std::string();
  }

  void read_salt(const char* member) {
    if (!salt_member_.empty()) request_.overridden_salts.push_back(salt_member_);
    salt_member_ = {member, member};
    const bool is_list = json_.peek() == '[';
    const char* start = json_.position();
    request_.cache_salt = is_list ? read_first_text() : read_text("cache_salt");
    request_.salt_json = {start, json_.position()};
  }

  /// Consumes the value of a member that does not affect the prompt.
  void look_for_transfer(std::string_view key) {
    if (json_.peek() == '{' && among(extra_argument_keys, key)) {
      json_.each_member([this](std::string_view inner, const char*) { look_for_transfer(inner); });
    } else if (json_.skip() != "null" && is_transfer_field(key)) {
      request_.transfer_field = key;
    }
  }

  void check_tokens(std::string_view key) {
    TokenList unused;
    json_.tokens(key, unused);
  }

  void read_prompts(std::string_view key) {
    if (std::exchange(key == "prompt" ? has_prompt_ : has_input_, true)) {
      request_.tokens = TokenList();
      text_.clear();
      request_.text_prompt = {};
      request_.is_batch = false;
    }
    const char first = json_.peek_inside();
    if (first != '[' && first != '"') return read_prompt(key, true);
    std::size_t count = 0;
    json_.each_element([&] {
      if (starts_number(json_.peek())) {
        throw RequestError(400, fmt::format("{}[{}] is a number in a list of prompts", key, count));
      }
      read_prompt(key, count++ == 0);
    });
    request_.is_batch = count > 1;
  }

  void read_prompt(std::string_view key, bool is_first) {
    if (starts_number(json_.peek_inside())) return is_first ? json_.tokens(key, request_.tokens) : check_tokens(key);
    const char* start = json_.position();
    walk_conversation(is_first ? &text_ : nullptr);
    if (is_first && key == "prompt" && *start == '"') request_.text_prompt = {start, json_.position()};
  }

  void walk_conversation(std::string* text) {
    in_conversation_ = true;
    walk(text);
    in_conversation_ = false;
  }

  /// Consumes a value, and appends its strings to `text` if that is given.
  void walk(std::string* text) {
    const char first = text == nullptr ? '\0' : json_.peek();
    if (first == '[') {
      json_.each_element([&] { walk(text); });
    } else if (first == '{') {
      json_.each_member([&](std::string_view key, const char*) { walk_member(key, *text); });
    } else if (first == '"' && keeps_text_) {
      text->append(json_.raw_string());
    } else {
      json_.skip();
    }
  }

  void walk_member(std::string_view key, std::string& text) {
    const bool is_null = json_.peek() == 'n';
    if (in_conversation_ && !is_null && among(media_keys, key)) {
      request_.has_media = true;
      std::string media;
      walk(&media);
      text += fmt::format("{:016x}", hash_bytes(media));
    } else {
      walk(among(unrendered_keys, key) ? nullptr : &text);
    }
  }

  JsonReader json_;
  const bool keeps_text_;
  InferenceRequest request_;
  std::string text_;
  std::string preamble_;
  /// The last member with each of the `template_keys`.
  std::string_view template_members_[std::size(template_keys)];
  /// The last member named cache_salt. It only marks the start until the next member shows where it ends.
  std::string_view salt_member_;
  bool has_prompt_ = false;
  bool has_input_ = false;
  bool in_conversation_ = false;
};

}  // namespace

std::string InferenceRequest::tokenize_body() const {
  std::string body = "{";
  std::size_t size = model.size() + text_prompt.size() + 64;
  for (const std::string_view member : template_members) size += member.size() + 1;
  body.reserve(size);
  if (!model.empty()) body.append("\"model\":").append(json_string(model)).append(",");
  if (!has_messages) body.append("\"prompt\":").append(text_prompt).append(",");
  for (const std::string_view member : template_members) body.append(member).append(",");
  body.back() = '}';
  return body;
}

InferenceRequest read_inference_request(std::string_view body) { return Reader(body, false).read(); }

std::string read_prompt_text(std::string_view body) {
  Reader reader(body, true);
  reader.read();
  return reader.take_text();
}

bool starts_like_json(std::string_view body) {
  // White space, the bytes of each byte order mark, and the zeros that pad a character in the wider encodings.
  using namespace std::string_view_literals;
  const std::size_t first = body.find_first_not_of(" \t\r\n\xEF\xBB\xBF\xFE\xFF\0"sv);
  return first != std::string_view::npos && body[first] == '{';
}

InferenceRequest read_inference_form(std::string_view content_type, std::string_view body) {
  InferenceRequest request;
  read_form(content_type, body, [&](std::string_view name, std::string_view value) {
    if (name == "model") request.model = value;
    if (name == "cache_salt") request.cache_salt = value;
    if (is_transfer_field(name)) request.transfer_field = name;
    if (name == "vllm_xargs" && starts_like_json(value)) {
      // vLLM parses this field as JSON.
      const std::string padded = std::string(value).append(json_padding, ' ');
      std::string field = read_inference_request({padded.data(), value.size()}).transfer_field;
      if (!field.empty()) request.transfer_field = std::move(field);
    }
  });
  return request;
}

std::string with_cache_salt(std::string_view body, const InferenceRequest& request, std::string_view salt) {
  std::string inserted = json_string(salt);
  std::string_view replaced = request.salt_json;
  if (replaced.empty()) {
    const std::size_t close = body.rfind('}');
    const bool is_empty = body[body.find_last_not_of(" \t\r\n", close - 1)] == '{';
    inserted = fmt::format(R"({}"cache_salt":{})", is_empty ? "" : ",", inserted);
    replaced = body.substr(close, 0);
  }
  std::string changed;
  changed.reserve(body.size() + inserted.size());
  const auto copy_up_to = [&](std::string_view left_out) {
    const auto size = static_cast<std::size_t>(left_out.data() - body.data());
    changed.append(body.substr(0, size));
    body.remove_prefix(size + left_out.size());
  };
  std::ranges::for_each(request.overridden_salts, copy_up_to);
  copy_up_to(replaced);
  changed.append(inserted).append(body);
  return changed;
}

TokenList read_tokenize_reply(std::string_view body) {
  std::optional<TokenList> tokens;
  try {
    JsonReader json = JsonReader::of_body(body, JsonReader::Dialect::python);
    json.each_member([&](std::string_view key, const char*) {
      if (key == "tokens") return json.tokens(key, tokens.emplace());
      json.skip();
    });
  } catch (const RequestError&) {
    tokens.reset();
  }
  if (!tokens) throw std::runtime_error("its reply has no array `tokens`");
  return std::move(*tokens);
}

}  // namespace kvatlas
