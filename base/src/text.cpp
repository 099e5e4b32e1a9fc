#include "base/text.hpp"

#include <fmt/core.h>

#include <bit>

namespace kvatlas {
namespace {

/// The bytes of the UTF-8 character at the start of `text`, or 0 if there is none.
std::size_t character_size(std::string_view text) {
  const auto first = static_cast<unsigned char>(text[0]);
  if (first < 0x80) return 1;
  const auto size = static_cast<std::size_t>(std::countl_one(first));
  if (first < 0xC2 || first > 0xF4 || size > text.size()) return 0;
  // A longer spelling of a small code point could hide a control.
  const auto second = static_cast<unsigned char>(text[1]);
  if ((first == 0xE0 && second < 0xA0) || (first == 0xF0 && second < 0x90)) return 0;
  return std::ranges::all_of(text.substr(1, size - 1), [](char c) { return (c & 0xC0) == 0x80; }) ? size : 0;
}

}  // namespace

std::string_view trimmed(std::string_view text) {
  constexpr const char* space = " \t\r\n";
  text.remove_prefix(std::min(text.find_first_not_of(space), text.size()));
  return text.substr(0, text.find_last_not_of(space) + 1);
}

std::string printable(std::string_view text) {
  std::string result;
  while (!text.empty()) {
    const auto first = static_cast<unsigned char>(text[0]);
    const std::size_t size = character_size(text);
    if (first < 0x20 || first == 0x7f || size == 0) {
      result += fmt::format("\\x{:02x}", first);
    } else if (first == 0xC2 && static_cast<unsigned char>(text[1]) < 0xA0) {
      // These are the C1 controls. To a terminal, U+009B means the same as ESC [.
      result += fmt::format("\\u{:04x}", static_cast<unsigned char>(text[1]));
    } else {
      result += text.substr(0, size);
    }
    text.remove_prefix(std::max<std::size_t>(size, 1));
  }
  return result;
}

}  // namespace kvatlas
