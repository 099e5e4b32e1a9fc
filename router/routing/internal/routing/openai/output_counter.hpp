// Counts the tokens of a streamed reply that may end without a `usage`.
//
// Engines send an event for each token, so the events that carry output are counted. The count is too low where an
// engine puts several tokens into one event and does not list their ids, as with speculative decoding.
#pragma once

#include <cstdint>
#include <string>

namespace kvatlas {

class OutputCounter {
 public:
  /// The pieces may be cut anywhere.
  void feed(std::string_view piece);
  std::uint32_t tokens() const { return tokens_; }

 private:
  /// The start of the line that has not ended yet.
  std::string line_;
  std::uint32_t tokens_ = 0;
};

}  // namespace kvatlas
