// What routing needs from an OpenAI request's body.
//
// The engine judges the body, so this reads as little as it can. It lets through what Python's JSON parser takes and
// strict ones do not, such as NaN, integers beyond 64 bits and half of a surrogate pair. As in Python, the last of
// two members with one name counts.
#pragma once

#include <kvatlas/events/types.hpp>

#include <string>
#include <string_view>
#include <vector>

#include "routing/openai/conversation.hpp"
#include "routing/openai/engine_tokens.hpp"

namespace kvatlas {

/// A member of the body that the prompt's tokens depend on.
struct TemplateMember {
  std::string_view name;
  /// The whole member, from the quote before its name, and its value alone.
  std::string_view json;
  std::string_view value;
};

/// The views point into the body.
struct InferenceRequest {
  Route route = Route::chat;
  std::string model;
  /// SGLang also takes a list of salts or adapters, with one for each prompt of a batch. These hold the first.
  std::string cache_salt;
  /// SGLang's way to name an adapter beside the model.
  std::string lora_path;
  /// 0 if the body sets no limit.
  std::uint32_t max_output_tokens = 0;
  std::string previous_response_id;
  /// The name of a field, such as kv_transfer_params, that has the engine take its KV from elsewhere or hand it out.
  /// It is empty if the body has none.
  std::string transfer_field;

  /// A prompt given as token ids. Here and below, a batch of prompts is represented by its first.
  EngineTokens given;
  bool is_batch = false;
  /// `n` asks for more than one completion.
  bool has_several_outputs = false;
  /// The prompt as JSON, if it is a string.
  std::string_view text_prompt;
  Conversation conversation;
  /// In the order of the body. The conversation is among them.
  std::vector<TemplateMember> template_members;

  /// The value of cache_salt as JSON, if there is one.
  std::string_view salt_json;
  /// Earlier members named cache_salt, each up to the start of the member that follows it.
  std::vector<std::string_view> overridden_salts;

  bool has_conversation() const { return !conversation.json.empty(); }
  /// The JSON of a template member's value. It is empty if the member is absent or null.
  std::string_view value_of(std::string_view name) const;
};

/// `body` must be followed by 64 readable bytes. Throws RequestError.
InferenceRequest read_inference_request(std::string_view body, Route route = Route::chat);

/// Whether Python could read the body as a JSON object, in UTF-8, UTF-16 or UTF-32, judging by its start.
bool starts_like_json(std::string_view body);

/// Reads the model, the salt and `transfer_field` from a form (form.hpp). Throws RequestError.
InferenceRequest read_inference_form(std::string_view content_type, std::string_view body);

/// The body that `request` was read from, with this as its only cache_salt, and no other change. Its capacity
/// leaves `json_padding` bytes after it.
std::string with_cache_salt(std::string_view body, const InferenceRequest& request, std::string_view salt);

}  // namespace kvatlas
