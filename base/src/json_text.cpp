#include "base/json_text.hpp"

#include <algorithm>

#include "base/json.hpp"

namespace kvatlas {

std::string to_text(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::string json_string(std::string_view text) {
  const auto plain = [](char c) { return c >= ' ' && c <= '~' && c != '"' && c != '\\'; };
  if (std::ranges::all_of(text, plain)) return std::string(1, '"').append(text).append(1, '"');
  return to_text(Json(text));
}

}  // namespace kvatlas
