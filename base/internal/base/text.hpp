// Comparing protocol words, such as the names of headers and schemes.
#pragma once

#include <algorithm>
#include <string_view>

namespace kvatlas {

/// Only ASCII letters count as having a case, whatever the locale.
inline bool equal_ignoring_case(std::string_view a, std::string_view b) {
  const auto lower = [](char c) { return c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c; };
  return std::ranges::equal(a, b, {}, lower, lower);
}

}  // namespace kvatlas
