// Writes the bodies with which an engine is asked for tokens. What the client sent keeps its bytes and its order,
// because a chat template shows the order of a schema's keys.
#pragma once

#include <span>

#include "routing/openai/inference_request.hpp"

namespace kvatlas {

/// How the server that will get the body wants it.
struct BodyForm {
  /// It is for a render route, and not for /tokenize.
  bool is_for_render = false;
  /// Each `reasoning_content` is to be repeated as `reasoning`, which is how vLLM's chat route reads it.
  bool repeats_reasoning = false;
  /// The route returns each image's tensors unless it is told not to.
  bool declines_tensors = false;
};

/// A list of messages that is being put together.
class MessageList {
 public:
  explicit MessageList(BodyForm form) : form_(form) {}

  void add(std::span<const Message> messages);
  /// `json` is an object.
  void add(std::string_view json) { add_joined({json}); }
  const std::string& json() const { return json_; }

 private:
  /// Adds the element that the pieces make up.
  void add_joined(std::initializer_list<std::string_view> pieces);

  BodyForm form_;
  std::string json_ = "[]";
};

/// Another value for one of the request's template members. It is ignored if the request lacks that member.
struct Replacement {
  std::string_view name;
  std::string_view value;
};

/// The member that holds the request's conversation.
inline std::string_view conversation_key(const InferenceRequest& request) {
  return request.route == Route::responses ? "input" : "messages";
}

/// Asks for the whole prompt. The request must have a conversation or a text prompt.
std::string tokenize_body(const InferenceRequest& request, BodyForm form);

/// Asks for another prompt with the same model and arguments.
std::string tokenize_body(const InferenceRequest& request, BodyForm form, std::span<const Replacement> replacements);

}  // namespace kvatlas
