// The messages of a chat, in the form of the chat, messages or responses API, as far as tokenizing needs to know them.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "indexer/query/json_reader.hpp"
#include "routing/openai/routes.hpp"

namespace kvatlas {

/// Claude Code starts each request with a line that begins like this and differs every time.
inline constexpr std::string_view billing_header = "x-anthropic-billing-header";

/// Who speaks, as a chat template sees it. A user's message that holds only results of tools is a tool's.
enum class Speaker : std::uint8_t { system, user, assistant, tool };

/// The views point into the request's body.
struct Message {
  /// An object, or the string that the responses API takes for a single message of the user.
  std::string_view json;
  /// It is the same for the ways in which clients rewrite a message from one turn to the next: with or without a cache
  /// mark, as a string or as one text part, and with any billing header.
  std::uint64_t hash = 0;
  /// The value of `reasoning_content`, if the message has it in place of `reasoning`.
  std::string_view reasoning_content;

  Speaker speaker = Speaker::user;
  bool has_text = false;
  bool has_reasoning = false;
  bool has_tool_result = false;
  bool has_media = false;
  /// It adds, removes or refers to a definition of a tool.
  bool changes_tools = false;
};

struct Conversation {
  static constexpr std::size_t max_messages = 16384;

  /// It is empty if the request has no conversation.
  std::string_view json;
  /// The first `max_messages` of them.
  std::vector<Message> messages;
  bool has_more_messages = false;
  bool has_media = false;
};

/// Consumes the value of `messages` or `input`. Its shape is for the engine to judge. Throws RequestError.
Conversation read_conversation(JsonReader& json, Route route);

/// Hashes the value of `system` in the messages API as Message::hash does.
std::uint64_t hash_system_prompt(std::string_view json);

/// Whether a member of a message or a part with this name holds an image, a sound, a video or a file.
bool is_media_key(std::string_view key);

/// Whether a text, with its escapes, ends a model's reasoning with a tag.
bool has_reasoning_tag(std::string_view text);

}  // namespace kvatlas
