#include "indexer/query/json_reader.hpp"

#include <fmt/core.h>
#include <simdjson.h>

#include <bit>
#include <charconv>
#include <cstring>
#include <limits>

#include "base/json_text.hpp"
#include "base/request_error.hpp"
#include "base/text.hpp"
#include "indexer/query/token_scan.hpp"

namespace kvatlas {
namespace {

// Strings and numbers are read eight bytes at a time, which may reach into the padding after the text.
static_assert(json_padding >= api::token_scan_padding && std::endian::native == std::endian::little);

constexpr std::string_view escape_letters = "\"\\/bfnrt";
constexpr std::string_view escape_meanings = "\"\\/\b\f\n\r\t";

constexpr std::uint64_t each_byte(std::uint8_t value) { return 0x0101010101010101U * value; }

std::uint64_t word_at(const char* place) {
  std::uint64_t word = 0;
  std::memcpy(&word, place, sizeof word);
  return word;
}

/// Sets the top bit of the first byte that is below `limit`, and of no byte before it.
std::uint64_t bytes_below(std::uint64_t word, std::uint8_t limit) {
  return (word - each_byte(limit)) & ~word & each_byte(0x80);
}

/// Marks the first quote, backslash or control character in the same way.
std::uint64_t string_stops(std::uint64_t word) {
  return bytes_below(word ^ each_byte(0x02), 0x21) | bytes_below(word ^ each_byte('\\'), 1);
}

/// Marks the first byte that is not a digit in the same way.
std::uint64_t non_digits(std::uint64_t word) {
  const std::uint64_t values = word ^ each_byte('0');
  return ((values + each_byte(0x76)) | values) & each_byte(0x80);
}

/// Returns the first byte that `mark` marks, or `end`.
template <std::uint64_t (*mark)(std::uint64_t)>
const char* find_marked(const char* place, const char* end) {
  for (; place < end; place += sizeof(std::uint64_t)) {
    if (const std::uint64_t marks = mark(word_at(place))) return std::min(place + std::countr_zero(marks) / 8, end);
  }
  return end;
}

/// Joins eight digits into pairs, then fours, and then their value.
std::uint64_t eight_digits(std::uint64_t word) {
  word = ((word & each_byte(0x0f)) * (10 << 8 | 1)) >> 8;
  word = ((word & 0x00ff00ff00ff00ffU) * (100 << 16 | 1)) >> 16;
  return ((word & 0x0000ffff0000ffffU) * (std::uint64_t{10000} << 32 | 1)) >> 32;
}

/// Returns nothing for a number beyond 64 bits.
std::optional<std::uint64_t> value_of(std::string_view digits) {
  constexpr std::string_view largest = "18446744073709551615";
  if (digits.size() > largest.size() || (digits.size() == largest.size() && digits > largest)) return std::nullopt;
  std::uint64_t value = 0;
  for (; digits.size() >= 8; digits.remove_prefix(8))
    value = value * 100'000'000 + eight_digits(word_at(digits.data()));
  for (const char digit : digits) value = value * 10 + static_cast<std::uint64_t>(digit - '0');
  return value;
}

/// Reads the \uXXXX at the start of `text`, if there is one.
std::optional<std::uint32_t> code_unit(std::string_view text) {
  std::uint32_t unit = 0;
  if (text.size() < 6 || !text.starts_with("\\u")) return std::nullopt;
  const char* end = text.data() + 6;
  return std::from_chars(text.data() + 2, end, unit, 16).ptr == end ? std::optional(unit) : std::nullopt;
}

void append_utf8(std::string& text, std::uint32_t code) {
  if (code < 0x80) return text.push_back(static_cast<char>(code));
  int following = 1 + static_cast<int>(code >= 0x800) + static_cast<int>(code >= 0x10000);
  text.push_back(static_cast<char>(0xff80U >> following | code >> 6 * following));
  while (following-- > 0) text.push_back(static_cast<char>(0x80 | (code >> 6 * following & 0x3f)));
}

}  // namespace

bool is_utf8(std::string_view text) { return text.empty() || simdjson::validate_utf8(text.data(), text.size()); }

JsonReader JsonReader::of_body(std::string_view body, Dialect dialect) {
  JsonReader reader(without_byte_order_mark(body), dialect);
  if (!is_utf8(body)) throw RequestError(400, "the body is not valid JSON: it must be encoded as UTF-8");
  if (reader.peek() != '{') throw RequestError(400, "the body must be a JSON object");
  return reader;
}

void JsonReader::fail(std::string_view problem) const {
  throw RequestError(400, fmt::format("the body is not valid JSON: {} at byte {}", problem, next_ - begin_));
}

char JsonReader::peek_inside() {
  if (peek() != '[') return '\0';
  JsonReader ahead = *this;
  ++ahead.next_;
  return ahead.peek();
}

void JsonReader::finish() {
  peek();
  if (next_ != end_) fail("more text follows the object");
}

void JsonReader::expect(char wanted) {
  if (peek() != wanted) fail(fmt::format("'{}' is missing", wanted));
  ++next_;
}

/// Enters an array or an object, and returns whether anything is in it.
bool JsonReader::open(char opening, char closing) {
  expect(opening);
  if (++depth_ > max_body_depth) {
    throw RequestError(400, fmt::format("the body is nested more than {} deep", max_body_depth));
  }
  return peek() != closing || advance(closing);
}

/// Moves past a comma and returns true, or leaves the array or object.
bool JsonReader::advance(char closing) {
  const char found = peek();
  if (found != ',' && found != closing) fail(fmt::format("',' or '{}' is missing", closing));
  ++next_;
  if (found == closing) --depth_;
  return found == ',';
}

std::string_view JsonReader::key(std::string& unescaped) {
  const std::string_view raw = raw_string();
  expect(':');
  if (!escaped_) return raw;
  unescaped = unescape(raw);
  return unescaped;
}

bool JsonReader::take(std::string_view word) {
  const bool found = std::string_view(next_, end_).starts_with(word);
  if (found) next_ += word.size();
  return found;
}

std::string_view JsonReader::skip() {
  const char first = peek();
  const char* start = next_;
  if (first == '"') {
    raw_string();
  } else if (first == '[') {
    each_element([this] { skip(); });
  } else if (first == '{') {
    each_member([this](std::string_view, const char*) { skip(); });
  } else if (first >= '0' && first <= '9') {
    skip_number();
  } else {
    const bool is_word = take("null") || take("true") || take("false") ||
                         (dialect_ == Dialect::python && (take("NaN") || take("Infinity") || take("-Infinity")));
    if (!is_word && !take("-")) fail("a value is missing");
    if (!is_word) skip_number();
  }
  return {start, next_};
}

void JsonReader::skip_digits() {
  const char* after = find_marked<non_digits>(next_, end_);
  if (after == next_) fail("a number is malformed");
  next_ = after;
}

/// Starts after the sign.
void JsonReader::skip_number() {
  if (!take("0")) skip_digits();
  if (take(".")) skip_digits();
  if (take("e") || take("E")) {
    if (!take("+")) take("-");
    skip_digits();
  }
}

std::optional<std::uint64_t> JsonReader::integer(bool or_negative) {
  std::string_view digits = skip();
  const bool is_negative = or_negative && digits.starts_with('-');
  digits.remove_prefix(is_negative ? 1 : 0);
  if (find_marked<non_digits>(digits.data(), next_) != next_) return std::nullopt;
  const auto value = value_of(digits);
  if (!value || !is_negative) return value;
  return *value <= std::uint64_t{1} << 63 ? std::optional(0 - *value) : std::nullopt;
}

void JsonReader::skip_escape() {
  const std::string_view rest(next_, end_);
  const auto is_letter = [&](char letter) { return letter == rest[1]; };
  if (rest.size() >= 2 && std::ranges::any_of(escape_letters, is_letter)) {
    next_ += 2;
  } else if (code_unit(rest)) {
    next_ += 6;
  } else {
    fail("an escape is malformed");
  }
}

std::string_view JsonReader::raw_string() {
  expect('"');
  const char* start = next_;
  for (escaped_ = false;; escaped_ = true) {
    next_ = find_marked<string_stops>(next_, end_);
    if (next_ == end_) fail("a string does not end");
    if (*next_ == '"') return {start, next_++};
    if (*next_ != '\\') fail("a string holds a control character");
    skip_escape();
  }
}

std::string JsonReader::string() { return unescape(raw_string()); }

/// Requires that raw_string() has checked the escapes.
std::string JsonReader::unescape(std::string_view raw) const {
  std::string text;
  text.reserve(raw.size());
  for (std::size_t at = raw.find('\\'); at != std::string_view::npos; at = raw.find('\\')) {
    text.append(raw.substr(0, at));
    raw.remove_prefix(at);
    const auto unit = code_unit(raw);
    if (!unit) text.push_back(escape_meanings[escape_letters.find(raw[1])]);
    raw.remove_prefix(unit ? 6 : 2);
    if (!unit) continue;

    std::uint32_t code = *unit;
    if (const std::uint32_t low = code_unit(raw).value_or(0); (code & 0xfc00) == 0xd800 && (low & 0xfc00) == 0xdc00) {
      code = 0x10000 + ((code & 0x3ff) << 10 | (low & 0x3ff));
      raw.remove_prefix(6);
    } else if ((code & 0xf800) == 0xd800) {
      if (dialect_ == Dialect::strict) fail("a string holds half of a surrogate pair");
      code = 0xfffd;
    }
    append_utf8(text, code);
  }
  text.append(raw);
  return text;
}

bool JsonReader::try_tokens(TokenList& tokens) {
  constexpr std::ptrdiff_t bytes_read_before = 8;
  tokens.clear();
  if (peek() != '[') return false;
  std::string_view list(next_ + 1, end_);
  list = list.substr(0, list.find(']') + 1);
  tokens.resize(api::token_scan_room(list.size()));
  const auto scan = next_ - begin_ < bytes_read_before ? std::nullopt : api::scan_tokens(list, tokens.data());
  tokens.resize(scan ? scan->count : 0);
  if (scan) next_ = list.data() + list.size();
  return scan.has_value();
}

void JsonReader::tokens(std::string_view name, TokenList& tokens) {
  if (try_tokens(tokens)) return;
  each_element([&] {
    peek();
    const char* start = next_;
    const auto id = integer();
    if (!id || *id > std::numeric_limits<Token>::max()) {
      const bool overflows = !id && find_marked<non_digits>(start, next_) == next_;
      throw RequestError(400, fmt::format("{:.64}[{}] must be an integer from 0 to 4294967295{}", name, tokens.size(),
                                          overflows ? ", but is beyond 64 bits" : ""));
    }
    tokens.push_back(static_cast<Token>(*id));
  });
}

}  // namespace kvatlas
