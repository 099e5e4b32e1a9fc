// For the hot paths that read or write JSON as text. Everything else uses nlohmann/json.
#pragma once

#include <string>
#include <string_view>

namespace kvatlas {

/// simdjson parses text where it lies if this many readable bytes follow it.
inline constexpr std::size_t json_padding = 64;

/// `text` as a JSON string with its quotes. Bytes that are not UTF-8 become U+FFFD.
std::string json_string(std::string_view text);

}  // namespace kvatlas
