// A prompt as an engine computes it, and how to read one from the engine's replies.
#pragma once

#include "indexer/query/json_reader.hpp"
#include "routing/select/prompt.hpp"

namespace kvatlas {

struct EngineTokens {
  TokenList tokens;
  /// In their order, and apart from each other.
  std::vector<Image> images;
};

/// Reads a reply of /tokenize or of a render route, which must be followed by 64 readable bytes. It returns nothing if
/// the reply holds no array of tokens.
std::optional<EngineTokens> read_engine_tokens(std::string_view body);

/// Consumes vLLM's `features`, which its render routes return and its /inference/v1/generate takes. What is not in
/// the expected shape is left out. Throws RequestError if the value is not JSON.
std::vector<Image> read_images(JsonReader& json);

}  // namespace kvatlas
