// Reads a request's JSON from front to back, and checks its syntax on the way.
//
// A parser that builds a tree or an index needs many times the size of a body that is dense with small values. This
// reader needs no memory beyond the values that its caller keeps. One thread uses it at a time. Every method throws
// RequestError with status 400 for malformed text.
#pragma once

#include <kvatlas/events/types.hpp>

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace kvatlas {

inline constexpr int max_body_depth = 256;

/// Makes a vector's resize() leave the new elements unwritten, so that room which is never used takes no memory.
template <typename T>
struct UnwrittenAllocator : std::allocator<T> {
  template <typename U>
  void construct(U* place) {
    ::new (place) U;
  }
};

using TokenList = std::vector<Token, UnwrittenAllocator<Token>>;

bool is_utf8(std::string_view text);

class JsonReader {
 public:
  /// The engines parse with Python, which also takes NaN, Infinity and half of a surrogate pair.
  enum class Dialect { strict, python };

  /// Reads one value that was cut from a body. `json_padding` readable bytes must follow it.
  JsonReader(std::string_view text, Dialect dialect)
      : begin_(text.data()), next_(begin_), end_(begin_ + text.size()), dialect_(dialect) {}
  /// Reads a whole body, which must be an object in UTF-8. It may start with a byte order mark.
  static JsonReader of_body(std::string_view body, Dialect dialect);

  /// Moves to the next value and returns its first character, or 0 at the end of the text.
  char peek() {
    while (next_ != end_ && (*next_ == ' ' || *next_ == '\n' || *next_ == '\t' || *next_ == '\r')) ++next_;
    return next_ == end_ ? '\0' : *next_;
  }
  /// The first character inside the array that comes next, or 0 if no array comes next.
  char peek_inside();
  const char* position() const { return next_; }
  /// Checks that nothing but white space is left.
  void finish();

  // Each of the methods below consumes one value.

  /// Returns the value's JSON.
  std::string_view skip();
  /// Returns what stands between a string's quotes, with its escapes as they are.
  std::string_view raw_string();
  std::string string();
  /// Returns nothing if the value is not an integer from 0 to 2^64 - 1. With `or_negative`, a negative integer of 64
  /// bits is returned in two's complement.
  std::optional<std::uint64_t> integer(bool or_negative = false);
  /// Replaces `tokens` with an array of token ids. Errors call the array `name`.
  void tokens(std::string_view name, TokenList& tokens);
  /// The fast way to do the same. It returns false, and consumes nothing, unless token_scan.hpp takes the array.
  bool try_tokens(TokenList& tokens);

  /// Calls `read()` for each element of an array, which it must consume.
  template <typename Read>
  void each_element(Read&& read) {
    for (bool more = open('[', ']'); more; more = advance(']')) read();
  }

  /// Calls `read(key, start)` for each member of an object, whose value it must consume. The key has no escapes and
  /// lasts for that call. `start` points to the key's opening quote.
  template <typename Read>
  void each_member(Read&& read) {
    std::string unescaped;
    for (bool more = open('{', '}'); more; more = advance('}')) {
      peek();
      const char* start = next_;
      read(key(unescaped), start);
    }
  }

 private:
  bool open(char opening, char closing);
  bool advance(char closing);
  void expect(char wanted);
  std::string_view key(std::string& unescaped);
  std::string unescape(std::string_view raw) const;
  void skip_escape();
  void skip_digits();
  void skip_number();
  bool take(std::string_view word);
  [[noreturn]] void fail(std::string_view problem) const;

  const char* begin_;
  const char* next_;
  const char* end_;
  Dialect dialect_;
  int depth_ = 0;
  /// Whether the string that was read last has an escape.
  bool escaped_ = false;
};

}  // namespace kvatlas
