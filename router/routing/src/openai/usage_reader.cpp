#include "routing/openai/usage_reader.hpp"

#include <simdjson.h>

#include <algorithm>
#include <cstring>
#include <limits>

namespace kvatlas {
namespace {

/// Generated text cannot imitate it, since a quote inside a JSON string is escaped.
constexpr std::string_view key = "\"usage\":";
/// The key, a space and the brace.
constexpr std::size_t max_lead_bytes = key.size() + 2;
constexpr std::size_t max_object_bytes = 1024;
constexpr std::size_t max_head_bytes = 2048;
constexpr std::uint64_t max_count = std::numeric_limits<std::int32_t>::max();

/// The position of the last usage object's opening brace.
std::size_t find_object(std::string_view text) {
  std::size_t found = std::string_view::npos;
  for (std::size_t from = 0;;) {
    const void* match = memmem(text.data() + from, text.size() - from, key.data(), key.size());
    if (match == nullptr) return found;
    from = static_cast<std::size_t>(static_cast<const char*>(match) - text.data()) + key.size();
    if (text.substr(from).starts_with(' ')) ++from;
    if (text.substr(from).starts_with('{')) found = from;
  }
}

/// `text` starts with the object, and may go on after it.
Usage read_object(std::string_view text) {
  std::size_t size = 0;
  for (int depth = 0; size < text.size() && (size == 0 || depth > 0); ++size) {
    depth += (text[size] == '{') - (text[size] == '}');
  }
  thread_local simdjson::dom::parser parser;
  simdjson::dom::element object;
  if (size == 0 || parser.parse(text.data(), size).get(object) != simdjson::SUCCESS) return {};
  const auto count = [&](std::initializer_list<std::string_view> pointers) -> std::optional<std::uint32_t> {
    for (const std::string_view pointer : pointers) {
      std::uint64_t value = 0;
      if (!object.at_pointer(pointer).get(value) && value <= max_count) return value;
    }
    return std::nullopt;
  };
  Usage usage{count({"/prompt_tokens", "/input_tokens"}),
              count({"/prompt_tokens_details/cached_tokens", "/input_tokens_details/cached_tokens"}),
              count({"/completion_tokens", "/output_tokens"})};
  const auto read = count({"/cache_read_input_tokens"});
  const auto written = count({"/cache_creation_input_tokens"});
  if (!usage.prompt_tokens || usage.cached_tokens || !(read || written)) return usage;
  usage.cached_tokens = read.value_or(0);
  // Anthropic's input_tokens leaves out the tokens that were read from the cache, and those that were written to it.
  if (!count({"/prompt_tokens"})) {
    usage.prompt_tokens =
        std::min(max_count, std::uint64_t{*usage.prompt_tokens} + read.value_or(0) + written.value_or(0));
  }
  return usage;
}

/// Empty unless `head` is the start of one of Anthropic's streams.
Usage read_message_start(std::string_view head) {
  const std::size_t start = head.find("\"message_start\"");
  if (start == std::string_view::npos || head.starts_with('{')) return {};
  const std::size_t line_start = head.rfind('\n', start) + 1;
  const std::string_view line = head.substr(line_start, head.find('\n', start) - line_start);
  return read_object(line.substr(std::min(find_object(line), line.size())));
}

}  // namespace

void UsageReader::feed(std::string_view piece) {
  if (piece.empty()) return;
  head_ += piece.substr(0, max_head_bytes - head_.size());
  if (!object_.empty()) object_ += piece.substr(0, max_object_bytes - object_.size());
  const std::size_t before = seam_.size();
  seam_ += piece.substr(0, max_lead_bytes);
  if (const std::size_t brace = find_object(piece); brace != std::string_view::npos) {
    object_ = piece.substr(brace, max_object_bytes);
  } else if (const std::size_t across = find_object(seam_); across != std::string_view::npos && across >= before) {
    object_ = piece.substr(across - before, max_object_bytes);
  }
  if (piece.size() > max_lead_bytes) seam_ = piece.substr(piece.size() - max_lead_bytes);
  seam_.erase(0, seam_.size() - std::min(seam_.size(), max_lead_bytes));
}

Usage UsageReader::usage() const {
  Usage usage = read_object(object_);
  if (usage.cached_tokens) return usage;
  const Usage first = read_message_start(head_);
  if (first.cached_tokens || usage.prompt_tokens.value_or(0) < first.prompt_tokens.value_or(0)) {
    usage.prompt_tokens = first.prompt_tokens;
    usage.cached_tokens = first.cached_tokens;
  }
  return usage;
}

}  // namespace kvatlas
