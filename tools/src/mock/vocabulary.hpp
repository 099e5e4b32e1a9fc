// The mock engine's tokenizer and its made-up speech.
//
// A token is a word of up to eight bytes with the space before it, or any other single byte. As with a real tokenizer,
// a text's tokens start with those of its prefix, and a reply that is sent back gives the tokens that it was made of.
#pragma once

#include <kvatlas/events/types.hpp>

#include <string_view>
#include <vector>

namespace kvatlas::mock {

void append_tokens(std::string_view text, std::vector<Token>& tokens);

/// The chat template: a turn is begin_turn(), its text, and end_turn().
void begin_turn(std::string_view role, std::vector<Token>& tokens);
void end_turn(std::vector<Token>& tokens);

struct Word {
  /// It needs no escaping in JSON.
  std::string_view text;
  Token token;
};

/// One word of the reply that `seed` stands for.
const Word& reply_word(std::uint64_t seed, std::size_t position);

}  // namespace kvatlas::mock
