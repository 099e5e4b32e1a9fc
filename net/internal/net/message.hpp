// What the server and the client share.
#pragma once

#include <cstdint>
#include <initializer_list>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "base/json_text.hpp"
#include "base/text.hpp"

namespace kvatlas::http {

inline constexpr std::string_view json_type = "application/json";

struct Header {
  std::string_view name;
  std::string_view value;
};

/// Headers as an argument: a vector, an array or a braced list.
struct Headers : std::span<const Header> {
  using span::span;
  Headers(std::initializer_list<Header> list) : span(list.begin(), list.size()) {}
};

/// The first header of that name, in any case; empty if there is none.
std::string_view find_header(Headers headers, std::string_view name);

/// Appends "name: value" and a line end. Control characters in the value are percent-encoded, so any text is safe.
void append_header(std::string& head, std::string_view name, std::string_view value);

/// Undoes percent-encoding. A malformed escape stays as it is.
std::string percent_decode(std::string_view text);

/// {"error": "message"}, or OpenAI's shape if `path` is under /v1/.
std::string error_body(std::string_view path, int status, std::string_view message);

/// Whether an Authorization header carries this bearer token. The time taken says nothing about the token.
bool bearer_matches(std::string_view authorization, std::string_view token);

}  // namespace kvatlas::http
