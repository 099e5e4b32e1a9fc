// What routing needs from an OpenAI request's body.
//
// The engine judges the body, so this reads as little as it can. It lets through what Python's JSON parser takes and
// strict ones do not, such as NaN, integers beyond 64 bits and half of a surrogate pair.
#pragma once

#include <kvatlas/events/types.hpp>

#include <string>
#include <string_view>
#include <vector>

namespace kvatlas {

inline constexpr int max_body_depth = 256;

/// The views point into the body.
struct InferenceRequest {
  std::string model;
  std::string cache_salt;
  std::string previous_response_id;
  /// SGLang's way to name an adapter beside the model.
  std::string lora_path;

  /// Of a prompt given as token ids. Here and below, a batch of prompts is represented by its first.
  std::vector<Token> tokens;
  /// Of any other prompt: its texts in order, with a hash in place of each image.
  std::string text;
  bool is_batch = false;
  bool has_messages = false;
  bool has_media = false;

  /// The prompt as JSON, if it is a string.
  std::string_view text_prompt;
  /// The other members that the tokens depend on, each as "name":value.
  std::vector<std::string_view> template_members;
  /// The value of cache_salt as JSON, if there is one.
  std::string_view salt_json;

  /// Whether /tokenize can tell the engine's tokens.
  bool tokenizable() const { return !has_media && (has_messages || !text_prompt.empty()); }
  /// The body for /tokenize. The values keep their bytes, since a chat template shows the order of a schema's keys.
  std::string tokenize_body() const;
};

/// `body` must be followed by 64 readable bytes. Throws RequestError.
InferenceRequest read_inference_request(std::string_view body);

/// The body that `request` was read from, with this cache_salt and no other change.
std::string with_cache_salt(std::string_view body, const InferenceRequest& request, std::string_view salt);

/// The field `model` of a multipart form; empty if there is none.
std::string_view form_model(std::string_view body);

/// The tokens in a reply of /tokenize, which must be followed by 64 readable bytes. Throws std::runtime_error.
std::vector<Token> read_tokenize_reply(std::string_view body);

}  // namespace kvatlas
