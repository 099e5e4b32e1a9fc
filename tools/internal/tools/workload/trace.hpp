// A trace holds the times and lengths of requests, and ids that show which prefixes they share. It holds no text.
#pragma once

#include <kvatlas/events/types.hpp>

#include <optional>
#include <string>
#include <vector>

namespace kvatlas {

/// The tokens that a hash id stands for in Mooncake's traces, and in generated ones.
inline constexpr std::uint32_t trace_block_tokens = 512;
/// The limit on a request's input, and on its output.
inline constexpr std::uint32_t max_trace_tokens = 1U << 24;

struct TraceRequest {
  double timestamp_ms = 0;
  std::uint32_t input_length = 0;
  std::uint32_t output_length = 0;
  /// Just enough to cover the input and the repeated output. The last one may stand for fewer than `id_tokens`.
  std::vector<std::uint64_t> hash_ids;

  /// A request with a delay is a later turn. It follows the request before it in the same session, and the delay is the
  /// pause after that one's reply. If the trace gives it no timestamp, it has that request's.
  std::uint64_t session = 0;
  std::optional<double> delay_ms;
  /// Whether a later turn waits for the reply and the pause even when its timestamp has passed.
  bool awaits_reply = false;

  std::uint32_t id_tokens = trace_block_tokens;
  /// How much of the output is known to come back in the next turn's prompt.
  std::uint32_t repeated_output = 0;
  /// A trace that kvatlas recorded also has the engine's block size, and finer ids for the start of the prompt.
  /// traffic_trace.hpp says what each of them covers.
  std::uint32_t block_size = 0;
  std::vector<std::uint64_t> block_ids;

  friend bool operator==(const TraceRequest&, const TraceRequest&) = default;
};

/// Requests in the order of their timestamps, which start at 0.
using Trace = std::vector<TraceRequest>;

struct TraceFile {
  Trace requests;
  /// Such as "Mooncake". It is empty for generated traffic.
  std::string dialect;
  /// One sentence for each thing that the file left open, and what was assumed instead.
  std::vector<std::string> assumptions;
  /// The file does not say when replies ended, so some delays were measured from the earlier turn's arrival.
  bool delays_include_replies = false;
};

/// Reads JSON Lines in any known dialect, plain or compressed; "-" is standard input. It logs its assumptions, and a
/// torn last line, as warnings. Throws DecodeError, naming the line, or std::runtime_error.
TraceFile read_trace_file(const std::string& path);
inline Trace read_trace(const std::string& path) { return read_trace_file(path).requests; }

/// Sorts by time and moves the first request to 0.
void put_in_order(Trace& trace);

/// Replaces `tokens` with made-up ones below 32,000. Equal hash ids give equal tokens, and others unrelated ones.
void fill_tokens(const TraceRequest& request, std::vector<Token>& tokens);

/// Returns cheap substitutes for the hashes of the whole blocks in a request's input and repeated output. Two chains
/// are equal as far as the trace shows that their tokens are.
std::vector<LocalHash> block_hashes(const TraceRequest& request, std::uint32_t block_size);

}  // namespace kvatlas
