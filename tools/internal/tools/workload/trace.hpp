// Requests in the format of the Mooncake traces: lengths and prefix ids, but no text.
#pragma once

#include <kvatlas/events/types.hpp>

#include <optional>
#include <string>
#include <vector>

namespace kvatlas {

/// The tokens that a hash id stands for. A request's last id stands for what remains.
inline constexpr std::uint32_t trace_block_tokens = 512;
/// The limit on a request's input, and on its output.
inline constexpr std::uint32_t max_trace_tokens = 1U << 24;

struct TraceRequest {
  double timestamp_ms = 0;
  std::uint32_t input_length = 0;
  std::uint32_t output_length = 0;
  /// Just enough to cover the input.
  std::vector<std::uint64_t> hash_ids;
  /// With a delay, it is sent that long after the reply to the request before it in the same session. It then has that
  /// request's timestamp.
  std::uint64_t session = 0;
  std::optional<double> delay_ms;

  friend bool operator==(const TraceRequest&, const TraceRequest&) = default;
};

/// Requests in the order of their timestamps, which start at 0.
using Trace = std::vector<TraceRequest>;

/// Reads JSON Lines, plain or compressed; "-" is standard input. Throws DecodeError, naming the line, or
/// std::runtime_error. A torn last line is only a warning.
Trace read_trace(const std::string& path);

/// Sorts by time and moves the first request to 0.
void put_in_order(Trace& trace);

/// Replaces `tokens` with made-up ones below 32,000. Equal ids give equal tokens, and others unrelated ones.
void fill_tokens(const TraceRequest& request, std::vector<Token>& tokens);

}  // namespace kvatlas
