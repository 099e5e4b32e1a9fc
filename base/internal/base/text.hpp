// Comparing, trimming and escaping text.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace kvatlas {

/// Only ASCII letters count as having a case, whatever the locale.
inline bool equal_ignoring_case(std::string_view a, std::string_view b) {
  const auto lower = [](char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; };
  return std::ranges::equal(a, b, {}, lower, lower);
}

constexpr std::string_view without_byte_order_mark(std::string_view text) {
  return text.substr(text.starts_with("\xEF\xBB\xBF") ? 3 : 0);
}

/// Removes spaces, tabs and line breaks from both ends.
std::string_view trimmed(std::string_view text);

/// With its control characters escaped, so that users' text can neither forge a line nor steer the terminal.
std::string printable(std::string_view text);

}  // namespace kvatlas
