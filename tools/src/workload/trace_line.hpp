// Reads one line of a trace, in whichever dialect it is written. What takes the whole file to work out, such as the
// tokens that an id covers, is left to trace_file.cpp.
#pragma once

#include <memory>

#include "base/line_reader.hpp"
#include "tools/workload/trace.hpp"

namespace kvatlas {

/// A file with lines of several dialects is named after the last of them in this list.
enum class Dialect : std::uint8_t { mooncake, aiperf, bailian, dynamo, kvatlas };

struct TraceLine {
  std::uint64_t number = 0;
  Dialect dialect = Dialect::mooncake;
  /// Its `id_tokens` is 0 unless the line states it, and its timestamp is in the dialect's own unit.
  TraceRequest request;
  bool has_timestamp = false;
  bool has_output_length = false;
  bool has_ids = false;

  /// A hash of the session's name.
  std::optional<std::uint64_t> session;
  /// Qwen-Bailian names each request, and the one that it follows.
  std::optional<std::uint64_t> chat_id;
  std::optional<std::uint64_t> parent_chat_id;
  /// How long the request took when it was recorded, and its hit then.
  std::optional<double> duration_ms;
  std::uint32_t cached_tokens = 0;
};

class TraceLineParser {
 public:
  enum class Result : std::uint8_t {
    request,
    not_json,
    /// A record of something else, such as a tool call.
    other_event,
    /// A request that Dynamo logged without its prompt's hashes.
    request_without_replay,
  };

  TraceLineParser();
  ~TraceLineParser();

  /// Fills `line` if the result is `request`. Throws DecodeError for JSON that is no valid record.
  Result parse(const Line& text, TraceLine& line);

 private:
  struct Json;
  std::unique_ptr<Json> json_;
};

}  // namespace kvatlas
