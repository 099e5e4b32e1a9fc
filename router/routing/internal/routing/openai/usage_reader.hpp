// Finds the engine's `usage` in a reply as it passes, whole or streamed, in constant memory.
#pragma once

#include "routing/select/selector.hpp"

namespace kvatlas {

class UsageReader {
 public:
  /// The pieces may be cut anywhere.
  void feed(std::string_view piece);
  /// From the last usage object, in the shape of OpenAI's completions or responses or of Anthropic's messages.
  Usage usage() const;

 private:
  /// The start of the reply. Anthropic's streams count the prompt in their first event, and need not repeat that.
  std::string head_;
  /// The end of the last piece, where the key may have begun.
  std::string seam_;
  /// The start of the object, and whatever follows it.
  std::string object_;
};

}  // namespace kvatlas
