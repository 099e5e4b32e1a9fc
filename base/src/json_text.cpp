#include "base/json_text.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "base/json.hpp"

namespace kvatlas {

std::string to_text(const Json& json) {
  std::string text = json.dump(-1, ' ', false, Json::error_handler_t::replace);
  if (text.find('\xC2') == std::string::npos && text.find('\x7F') == std::string::npos) return text;
  // JSON allows DEL and the C1 controls in a string, but the text is often printed on a terminal.
  std::string escaped;
  for (std::size_t i = 0; i < text.size(); ++i) {
    const bool is_c1 = text[i] == '\xC2' && static_cast<unsigned char>(text[i + 1]) < 0xA0;
    if (is_c1 || text[i] == '\x7F') {
      escaped += fmt::format("\\u{:04x}", static_cast<unsigned char>(text[is_c1 ? ++i : i]));
    } else {
      escaped += text[i];
    }
  }
  return escaped;
}

std::string json_string(std::string_view text) {
  const auto plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, plain)) return std::string(1, '"').append(text).append(1, '"');
  return to_text(Json(text));
}

}  // namespace kvatlas
