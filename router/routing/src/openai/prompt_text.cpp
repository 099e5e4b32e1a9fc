#include "routing/openai/prompt_text.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <span>
#include <utility>

#include "events/block_hashing.hpp"
#include "routing/openai/conversation.hpp"

namespace kvatlas {
namespace {

/// Members that come before the conversation in the engine's prompt, wherever they are in the body.
constexpr std::string_view preamble_keys[] = {"system", "instructions", "tools", "documents"};
/// Clients write these differently from turn to turn for the same prompt, or no model sees them.
constexpr std::string_view unrendered_keys[] = {"type",   "role",      "cache_control",    "id",
                                                "status", "signature", "encrypted_content"};

bool among(std::span<const std::string_view> keys, std::string_view key) { return std::ranges::count(keys, key) > 0; }

class TextReader {
 public:
  TextReader(std::string_view body, Route route, bool drops_billing_header)
      : json_(JsonReader::of_body(body, JsonReader::Dialect::python)),
        route_(route),
        drops_billing_header_(drops_billing_header) {}

  std::string read() {
    json_.each_member([this](std::string_view key, const char*) {
      const bool is_prompt = key == "prompt" || key == "input" || (key == "text" && route_ == Route::generate);
      if (among(preamble_keys, key)) return append(key, preamble_);
      if (json_.peek() == 'n' || (!is_prompt && key != "messages")) return void(json_.skip());
      text_.clear();
      const char first = json_.peek_inside();
      is_prompt && (first == '"' || first == '[') ? append_first_of_batch() : append(key, text_);
    });
    return std::move(text_.insert(0, preamble_));
  }

 private:
  void append_first_of_batch() {
    bool is_first = true;
    json_.each_element([&] { std::exchange(is_first, false) ? append({}, text_) : void(json_.skip()); });
  }

  /// Consumes the value of the member `key`.
  void append(std::string_view key, std::string& text) {
    const char first = json_.peek();
    if (among(unrendered_keys, key) || (first != '"' && first != '[' && first != '{')) {
      json_.skip();
    } else if (&text == &text_ && is_media_key(key)) {
      text += fmt::format("{:016x}", hash_bytes(json_.skip()));
    } else if (first == '[') {
      json_.each_element([&] { append({}, text); });
    } else if (first == '{') {
      json_.each_member([&](std::string_view inner, const char*) { append(inner, text); });
    } else {
      const std::string_view words = json_.raw_string();
      const bool is_dropped = drops_billing_header_ && key != "system" && words.starts_with(billing_header);
      if (!is_dropped) text.append(words);
    }
  }

  JsonReader json_;
  const Route route_;
  const bool drops_billing_header_;
  std::string preamble_;
  std::string text_;
};

}  // namespace

std::string read_prompt_text(std::string_view body, Route route, bool drops_billing_header) {
  return TextReader(body, route, drops_billing_header && route == Route::messages).read();
}

}  // namespace kvatlas
