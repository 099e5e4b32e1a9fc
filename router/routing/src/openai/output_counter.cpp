#include "routing/openai/output_counter.hpp"

#include <simdjson.h>

namespace kvatlas {
namespace {

using simdjson::dom::element;

/// A longer event is not parsed, and counts as one token.
constexpr std::size_t max_line_bytes = 16384;
constexpr std::string_view data_field = "data:";

bool has_content(element value) {
  if (std::string_view text; !value.get(text)) return !text.empty();
  if (simdjson::dom::array items; !value.get(items)) return items.size() > 0;
  return value.is_object();
}

/// A chat's first event names only the role, and its last often only the reason for the end.
std::size_t tokens_in_choice(element choice) {
  if (simdjson::dom::array ids; !choice["token_ids"].get(ids) && ids.size() > 0) return ids.size();
  if (element text; !choice["text"].get(text)) return has_content(text) ? 1 : 0;
  simdjson::dom::object delta;
  if (choice["delta"].get(delta)) return 0;
  for (const auto [key, value] : delta) {
    if (key != "role" && has_content(value)) return 1;
  }
  return 0;
}

std::size_t tokens_in_line(std::string_view line) {
  if (!line.starts_with(data_field)) return 0;
  if (line.size() == max_line_bytes) return 1;
  line.remove_prefix(data_field.size());
  thread_local simdjson::dom::parser parser;
  element event;
  if (parser.parse(line.data(), line.size()).get(event) || !event.is_object()) return 0;
  simdjson::dom::array choices;
  // SGLang's /generate has no choices.
  if (event["choices"].get(choices)) return 1;
  std::size_t tokens = 0;
  for (const element choice : choices) tokens += tokens_in_choice(choice);
  return tokens;
}

}  // namespace

void OutputCounter::feed(std::string_view piece) {
  for (;;) {
    const std::size_t end = piece.find('\n');
    line_ += piece.substr(0, std::min(end, max_line_bytes - line_.size()));
    if (end == std::string_view::npos) return;
    tokens_ += static_cast<std::uint32_t>(tokens_in_line(line_));
    line_.clear();
    piece.remove_prefix(end + 1);
  }
}

}  // namespace kvatlas
