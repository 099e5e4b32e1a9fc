// Reads a JSON array of token ids several times faster than a general parser, whose work on such an array would
// otherwise be most of a query's cost.
//
// It takes only what JSON encoders write by default: integers of up to seven digits with "," or ", " between them.
// For anything else, valid or not, and on processors without AVX2, it declines and leaves the text to JsonReader.
#pragma once

#include <kvatlas/events/types.hpp>

#include <optional>
#include <string_view>

namespace kvatlas::api {

inline constexpr std::size_t token_scan_padding = 64;

/// How many tokens the output must have room for.
constexpr std::size_t token_scan_room(std::size_t text_bytes) { return text_bytes / 2 + 8; }

struct TokenScan {
  std::size_t count;
  /// The position of the closing bracket.
  std::size_t bytes;
};

/// `text` starts just after the opening bracket and may go on past the closing one. Eight bytes before it and
/// `token_scan_padding` after it must be readable.
std::optional<TokenScan> scan_tokens(std::string_view text, Token* out);

}  // namespace kvatlas::api
