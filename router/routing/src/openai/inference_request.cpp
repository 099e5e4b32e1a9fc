#include "routing/openai/inference_request.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>
#include <set>
#include <span>
#include <utility>

#include "base/json_text.hpp"
#include "base/request_error.hpp"
#include "routing/openai/form.hpp"

namespace kvatlas {
namespace {

/// What the tokens depend on in vLLM or SGLang, beside the model and a text prompt. An engine ignores the other's.
constexpr std::string_view chat_keys[] = {"messages",
                                          "tools",
                                          "tool_choice",
                                          "parallel_tool_calls",
                                          "documents",
                                          "add_generation_prompt",
                                          "continue_final_message",
                                          "add_special_tokens",
                                          "chat_template",
                                          "chat_template_kwargs",
                                          "reasoning_effort",
                                          "reasoning",
                                          "thinking",
                                          "task",
                                          "response_format",
                                          "input_ids",
                                          "truncate_prompt_tokens",
                                          "truncation_side",
                                          "media_io_kwargs",
                                          "mm_processor_kwargs"};
constexpr std::string_view messages_keys[] = {
    "messages", "system", "tools", "tool_choice", "thinking", "output_config", "chat_template_kwargs"};
constexpr std::string_view responses_keys[] = {"input",
                                               "instructions",
                                               "tools",
                                               "tool_choice",
                                               "parallel_tool_calls",
                                               "reasoning",
                                               "text",
                                               "truncation",
                                               "previous_input_messages",
                                               "chat_template_kwargs",
                                               "media_io_kwargs",
                                               "mm_processor_kwargs"};

constexpr std::string_view prompt_keys[] = {"prompt", "input"};
constexpr std::string_view generate_prompt_keys[] = {"prompt", "text", "input_ids", "token_ids"};
constexpr std::string_view output_limit_keys[] = {"max_tokens", "max_completion_tokens", "max_output_tokens",
                                                  "max_new_tokens"};
/// vLLM copies these objects into a request's extra arguments, which is where its connectors look for their parameters.
constexpr std::string_view extra_argument_keys[] = {"vllm_xargs", "sampling_params", "extra_args"};

bool among(std::span<const std::string_view> keys, std::string_view key) { return std::ranges::count(keys, key) > 0; }

bool is_transfer_field(std::string_view key) {
  return key == "kv_transfer_params" || key == "ec_transfer_params" || key.starts_with("bootstrap_");
}

bool starts_number(char first) { return first == '-' || (first >= '0' && first <= '9'); }

std::span<const std::string_view> template_keys_of(Route route) {
  if (route == Route::messages) return messages_keys;
  if (route == Route::responses) return responses_keys;
  if (route == Route::generate) return {};
  return chat_keys;
}

class Reader {
 public:
  Reader(std::string_view body, Route route)
      : json_(JsonReader::of_body(body, JsonReader::Dialect::python)), request_{.route = route} {}

  InferenceRequest read() {
    const auto template_keys = template_keys_of(request_.route);
    json_.each_member([&](std::string_view key, const char* start) {
      if (salt_member_.data() != nullptr && salt_member_.empty()) salt_member_ = {salt_member_.data(), start};
      json_.peek();
      const char* value = json_.position();
      read_member(key, start);
      const auto known = std::ranges::find(template_keys, key);
      if (known == template_keys.end()) return;
      std::erase_if(request_.template_members, [&](const TemplateMember& earlier) { return earlier.name == key; });
      request_.template_members.push_back({*known, {start, json_.position()}, {value, json_.position()}});
    });
    json_.finish();
    return std::move(request_);
  }

 private:
  void read_member(std::string_view key, const char* start) {
    const bool is_generate = request_.route == Route::generate;
    if (key == "model") {
      request_.model = read_text(key);
    } else if (key == "cache_salt") {
      read_salt(start);
    } else if (key == "lora_path") {
      request_.lora_path = read_first_text();
    } else if (key == "n") {
      const std::string_view count = json_.skip();
      request_.has_several_outputs = count != "1" && count != "null";
    } else if (key == "previous_response_id") {
      request_.previous_response_id = read_text(key);
    } else if (!is_generate && key == (request_.route == Route::responses ? "input" : "messages")) {
      request_.conversation = read_conversation(json_, request_.route);
    } else if (is_generate ? among(generate_prompt_keys, key) : among(prompt_keys, key)) {
      read_prompts(key);
    } else if (is_generate && key == "features") {
      request_.given.images = read_images(json_);
    } else if (key.ends_with("token_ids") && starts_number(json_.peek_inside())) {
      check_tokens(key);
    } else {
      read_argument(key);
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
  void read_argument(std::string_view key) {
    if (json_.peek() == '{' && among(extra_argument_keys, key)) {
      json_.each_member([this](std::string_view inner, const char*) { read_argument(inner); });
    } else if (among(output_limit_keys, key)) {
      const std::string_view number = json_.skip();
      std::from_chars(number.data(), number.data() + number.size(), request_.max_output_tokens);
    } else if (json_.skip() != "null" && is_transfer_field(key)) {
      request_.transfer_field = key;
    }
  }

  void check_tokens(std::string_view key) {
    TokenList unused;
    json_.tokens(key, unused);
  }

  void read_prompts(std::string_view key) {
    if (!seen_prompt_keys_.emplace(key).second) {
      request_.given.tokens = TokenList();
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
    if (starts_number(json_.peek_inside())) {
      return is_first ? json_.tokens(key, request_.given.tokens) : check_tokens(key);
    }
    const std::string_view prompt = json_.skip();
    if (is_first && (key == "prompt" || key == "text") && prompt.starts_with('"')) request_.text_prompt = prompt;
  }

  JsonReader json_;
  InferenceRequest request_;
  /// The last member named cache_salt. It only marks the start until the next member shows where it ends.
  std::string_view salt_member_;
  std::set<std::string> seen_prompt_keys_;
};

}  // namespace

std::string_view InferenceRequest::value_of(std::string_view name) const {
  const auto member = std::ranges::find(template_members, name, &TemplateMember::name);
  return member == template_members.end() || member->value == "null" ? std::string_view() : member->value;
}

InferenceRequest read_inference_request(std::string_view body, Route route) { return Reader(body, route).read(); }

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
  changed.reserve(body.size() + inserted.size() + json_padding);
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

}  // namespace kvatlas
