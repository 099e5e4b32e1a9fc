#include "routing/openai/tokenize_body.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/json_text.hpp"

namespace kvatlas {

void MessageList::add_joined(std::initializer_list<std::string_view> pieces) {
  json_.pop_back();
  if (json_ != "[") json_ += ',';
  for (const std::string_view piece : pieces) json_ += piece;
  json_ += ']';
}

void MessageList::add(std::span<const Message> messages) {
  for (const Message& message : messages) {
    const std::string_view json = message.json;
    if (json.starts_with('"')) {
      add_joined({R"({"role":"user","content":)", json, "}"});
    } else if (form_.repeats_reasoning && !message.reasoning_content.empty()) {
      add_joined({json.substr(0, json.size() - 1), R"(,"reasoning":)", message.reasoning_content, "}"});
    } else {
      add(json);
    }
  }
}

std::string tokenize_body(const InferenceRequest& request, BodyForm form) {
  const Conversation& conversation = request.conversation;
  const auto has_reasoning_content = [](const Message& message) { return !message.reasoning_content.empty(); };
  if (!form.repeats_reasoning || conversation.has_more_messages ||
      std::ranges::none_of(conversation.messages, has_reasoning_content)) {
    return tokenize_body(request, form, {});
  }
  MessageList messages(form);
  messages.add(conversation.messages);
  return tokenize_body(request, form, {{{conversation_key(request), messages.json()}}});
}

std::string tokenize_body(const InferenceRequest& request, BodyForm form, std::span<const Replacement> replacements) {
  const std::string model = json_string(request.model);
  std::vector<std::string_view> pieces{"{"};
  if (!request.model.empty()) pieces.insert(pieces.end(), {R"("model":)", model, ","});
  if (!request.has_conversation()) pieces.insert(pieces.end(), {R"("prompt":)", request.text_prompt, ","});
  for (const TemplateMember& member : request.template_members) {
    const auto other = std::ranges::find(replacements, member.name, &Replacement::name);
    const std::string_view head = member.json.substr(0, member.json.size() - member.value.size());
    pieces.insert(pieces.end(), {head, other == replacements.end() ? member.value : other->value, ","});
  }
  // A render route judges the request as its own route would.
  std::string for_render;
  if (form.is_for_render) {
    const char* limit = request.route == Route::responses ? "max_output_tokens" : "max_tokens";
    if (request.max_output_tokens > 0) for_render = fmt::format(R"("{}":{})", limit, request.max_output_tokens);
    if (!for_render.empty()) pieces.insert(pieces.end(), {for_render, ","});
  }
  if (form.declines_tensors) pieces.insert(pieces.end(), {R"("mm_payload":"none")", ","});
  pieces.back() = "}";

  std::size_t size = 0;
  for (const std::string_view piece : pieces) size += piece.size();
  std::string body;
  body.reserve(size);
  for (const std::string_view piece : pieces) body.append(piece);
  return body;
}

}  // namespace kvatlas
