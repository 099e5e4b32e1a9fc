// What is concluded from a request's record. The metrics, the request log and the dashboard agree by using this.
#pragma once

#include "routing/request_record.hpp"

namespace kvatlas {

/// A client that leaves has not made its request fail.
inline bool has_failed(const RequestRecord& record) {
  return !record.error.empty() || (record.status >= 400 && !record.client_left);
}

inline bool has_succeeded(const RequestRecord& record) { return !has_failed(record) && !record.client_left; }

/// It is known only for a complete stream of at least two tokens, whose length the engine reported.
inline std::optional<Duration> time_per_output_token(const RequestRecord& record) {
  const std::uint32_t tokens = record.usage.output_tokens.value_or(0);
  if (!has_succeeded(record) || !record.first_output || tokens < 2) return std::nullopt;
  return (record.total - *record.first_output) / (tokens - 1);
}

/// An engine's error may repeat the prompt. This says who may be shown an engine's own words.
enum class Audience : std::uint8_t {
  /// A file never gets them.
  file,
  /// Someone who may list the workers gets them, unless the engine rejected the request: vLLM then quotes the input.
  administrator,
};

inline bool may_quote(const Failure& failure, Audience audience) {
  using enum FailureKind;
  if (failure.kind == rejected) return false;
  const bool replied = failure.kind == unavailable || failure.kind == server_error || failure.kind == error_in_reply;
  return !replied || audience == Audience::administrator;
}

/// The failure's text, or a description without the engine's words.
inline std::string failure_text(const Failure& failure, Audience audience) {
  constexpr std::size_t max_bytes = 512;
  if (may_quote(failure, audience)) return failure.text.substr(0, max_bytes);
  if (failure.kind == FailureKind::error_in_reply) return "its reply held an error";
  return "status " + std::to_string(failure.status);
}

}  // namespace kvatlas
