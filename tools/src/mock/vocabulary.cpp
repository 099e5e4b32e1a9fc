#include "vocabulary.hpp"

#include <cstring>

namespace kvatlas::mock {
namespace {

constexpr Token begin_token = 1;
constexpr Token end_token = 2;
constexpr Token first_word_token = 16;
constexpr Token vocabulary_size = 150'000;
constexpr std::size_t max_word_bytes = 8;

bool is_letter(char c) { return (c >= '0' && c <= '9') || ((c | 32) >= 'a' && (c | 32) <= 'z') || (c & 0x80) != 0; }

/// The upper half of a product with an odd constant depends on every bit of the value.
std::uint64_t scatter(std::uint64_t value) { return (value ^ value >> 29) * 0x9E3779B97F4A7C15 >> 32; }

std::vector<Word> make_words() {
  std::vector<Word> words;
  for (const std::string_view text :
       {" the",   " cache", " holds",  " a",  " block", " of",    " tokens", " and",  " each",   " worker",
        " knows", " its",   " prefix", " so", " every", " route", " finds",  " warm", " memory", " again"}) {
    std::vector<Token> tokens;
    append_tokens(text, tokens);
    words.push_back({text, tokens.front()});
  }
  return words;
}

}  // namespace

void append_tokens(std::string_view text, std::vector<Token>& tokens) {
  for (std::size_t at = 0; at < text.size();) {
    const bool spaced = text[at] == ' ' && at + 1 < text.size() && is_letter(text[at + 1]);
    at += spaced;
    std::size_t size = 1;
    while (is_letter(text[at]) && size < max_word_bytes && at + size < text.size() && is_letter(text[at + size]))
      ++size;
    std::uint64_t bytes = 0;
    std::memcpy(&bytes, text.data() + at, size);
    const std::uint64_t hash = scatter(spaced ? ~bytes : bytes);
    tokens.push_back(first_word_token + static_cast<Token>(hash % (vocabulary_size - first_word_token)));
    at += size;
  }
}

void begin_turn(std::string_view role, std::vector<Token>& tokens) {
  tokens.push_back(begin_token);
  append_tokens(role, tokens);
  append_tokens("\n", tokens);
}

void end_turn(std::vector<Token>& tokens) { tokens.push_back(end_token); }

const Word& reply_word(std::uint64_t seed, std::size_t position) {
  static const std::vector<Word> words = make_words();
  return words[scatter(scatter(seed + position)) % words.size()];
}

}  // namespace kvatlas::mock
