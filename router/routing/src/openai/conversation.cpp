#include "routing/openai/conversation.hpp"

#include <algorithm>
#include <cstring>

#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

constexpr std::string_view media_keys[] = {"image_url", "image",     "image_embeds", "input_audio", "audio_url",
                                           "video_url", "file_data", "audio_embeds", "file",        "source"};

/// A message, or a part of one.
struct Object {
  std::string_view role;
  std::string_view type;
  /// The sum of its members' hashes, without its type and its text.
  std::uint64_t others = 0;
  std::string_view text;
};

/// Reads one message, and fills in what it finds.
class MessageReader {
 public:
  MessageReader(JsonReader& json, Route route) : json_(json), drops_billing_(route == Route::messages) {}

  Message read() {
    const char first = json_.peek();
    const char* start = json_.position();
    if (first == '{') {
      read_members(head_);
      message_.hash = hash_of(head_);
      message_.speaker = speaker();
    } else {
      message_.hash = hash_bytes("role", hash_bytes("user")) + hash_bytes("content", read_content());
    }
    message_.json = {start, json_.position()};
    if (has_own_reasoning_) message_.reasoning_content = {};
    if (message_.speaker == Speaker::assistant && !message_.has_reasoning) {
      message_.has_reasoning = head_.type == "reasoning" || has_reasoning_tag(message_.json);
    }
    return message_;
  }

  std::uint64_t read_system_prompt() {
    // vLLM looks for the billing header only in a list.
    if (json_.peek() == '[') head_.role = "system";
    return read_content();
  }

 private:
  Speaker speaker() {
    const std::string_view role = head_.role;
    if (role == "system" || role == "developer") return Speaker::system;
    if (role == "user") return message_.has_tool_result && !has_own_parts_ ? Speaker::tool : Speaker::user;
    if (role != "tool" && role != "function" && !head_.type.ends_with("_output")) return Speaker::assistant;
    message_.has_tool_result = true;
    return Speaker::tool;
  }

  void read_members(Object& object) {
    json_.each_member([&](std::string_view key, const char*) {
      const bool is_string = json_.peek() == '"';
      if (key == "cache_control") {
        json_.skip();
      } else if (key == "type" && is_string) {
        object.type = json_.raw_string();
      } else if (key == "text" && is_string) {
        object.text = json_.raw_string();
      } else if (key == "role" && is_string) {
        object.role = json_.raw_string();
        object.others += hash_bytes(key, hash_bytes(object.role));
      } else if (key == "content" || key == "output") {
        object.others += hash_bytes(key, read_content());
      } else {
        const std::string_view value = json_.skip();
        object.others += hash_bytes(key, hash_bytes(value));
        if (value != "null") note_member(key, value, &object == &head_);
      }
    });
    if (object.type.starts_with("tool_") && object.type != "tool_use" && object.type != "tool_result") {
      message_.changes_tools = true;
    }
  }

  void note_member(std::string_view key, std::string_view value, bool is_of_message) {
    if (is_media_key(key)) message_.has_media = true;
    if (key == "tools") message_.changes_tools = true;
    if (key != "reasoning" && key != "reasoning_content" && key != "thinking") return;
    if (value != R"("")") message_.has_reasoning = true;
    if (is_of_message && key == "reasoning") has_own_reasoning_ = true;
    if (is_of_message && key == "reasoning_content") message_.reasoning_content = value;
  }

  /// Consumes a text, a part or a list of them. A list of one has the hash of its element, and a dropped text has 0.
  std::uint64_t read_content() {
    const char first = json_.peek();
    if (first == '"') return hash_text(json_.raw_string());
    if (first == '{') return read_part();
    if (first != '[') return hash_bytes(json_.skip());
    std::uint64_t hash = 0;
    json_.each_element([&] {
      const std::uint64_t part = read_content();
      if (part != 0) hash = hash == 0 ? part : hash_bytes({reinterpret_cast<const char*>(&part), sizeof part}, hash);
    });
    return hash;
  }

  std::uint64_t read_part() {
    Object part;
    ++part_depth_;
    read_members(part);
    --part_depth_;
    if (part_depth_ == 0) (part.type == "tool_result" ? message_.has_tool_result : has_own_parts_) = true;
    const bool is_plain_text = part.others == 0 && (part.type == "text" || part.type == "input_text");
    return is_plain_text ? hash_text(part.text) : hash_of(part);
  }

  std::uint64_t hash_of(const Object& object) {
    const bool has_type = !object.type.empty() && object.type != "message";
    return object.others + (has_type ? hash_bytes("type", hash_bytes(object.type)) : 0) +
           (object.text.empty() ? 0 : hash_bytes("text", hash_text(object.text)));
  }

  std::uint64_t hash_text(std::string_view text) {
    if (drops_billing_ && head_.role == "system" && text.starts_with(billing_header)) return 0;
    if (!text.empty()) message_.has_text = true;
    return hash_bytes(text);
  }

  JsonReader& json_;
  const bool drops_billing_;
  Message message_;
  Object head_;
  int part_depth_ = 0;
  /// It has parts other than the results of tools.
  bool has_own_parts_ = false;
  bool has_own_reasoning_ = false;
};

}  // namespace

Conversation read_conversation(JsonReader& json, Route route) {
  Conversation conversation;
  const auto read_message = [&] {
    const Message message = MessageReader(json, route).read();
    conversation.has_media = conversation.has_media || message.has_media;
    conversation.has_more_messages = conversation.messages.size() == Conversation::max_messages;
    if (!conversation.has_more_messages) conversation.messages.push_back(message);
  };
  const char first = json.peek();
  const char* start = json.position();
  if (first == '[') {
    json.each_element(read_message);
  } else if (first == '"' && route == Route::responses) {
    read_message();
  } else if (json.skip() == "null") {
    return conversation;
  }
  conversation.json = {start, json.position()};
  return conversation;
}

std::uint64_t hash_system_prompt(std::string_view json) {
  JsonReader reader(json, JsonReader::Dialect::python);
  return MessageReader(reader, Route::messages).read_system_prompt();
}

bool is_media_key(std::string_view key) { return std::ranges::count(media_keys, key) > 0; }

bool has_reasoning_tag(std::string_view text) {
  // Some encoders escape the angle brackets.
  constexpr std::string_view tag = "/think";
  return !text.empty() && memmem(text.data(), text.size(), tag.data(), tag.size()) != nullptr;
}

}  // namespace kvatlas
