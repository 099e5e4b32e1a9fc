#include "tools/workload/trace.hpp"

#include <fmt/core.h>
#include <simdjson.h>

#include <algorithm>
#include <cmath>

#include "base/decode_error.hpp"
#include "base/line_reader.hpp"
#include "base/log.hpp"
#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

constexpr std::uint64_t vocabulary = 32000;
constexpr double max_timestamp_ms = 1e14;
/// Ten years, which keeps a simulated clock within its range.
constexpr double max_span_ms = 3.2e11;

/// Data frames write integers as 512.0. Beyond 2^53 such a number may have been rounded.
std::optional<std::uint64_t> integer_bits(simdjson::dom::element item) {
  if (item.is_uint64()) return item.get_uint64().value_unsafe();
  if (item.is_int64()) return static_cast<std::uint64_t>(item.get_int64().value_unsafe());
  double number = 0;
  if (item.get(number) || number != std::floor(number) || std::abs(number) >= 0x1p53) return std::nullopt;
  return static_cast<std::uint64_t>(static_cast<std::int64_t>(number));
}

std::uint32_t read_length(simdjson::dom::object line, std::string_view name, std::uint64_t least) {
  simdjson::dom::element item;
  const std::optional<std::uint64_t> length = line[name].get(item) ? std::nullopt : integer_bits(item);
  if (!length || *length < least || *length > max_trace_tokens) {
    throw DecodeError(fmt::format("\"{}\" must be an integer from {} to {}", name, least, max_trace_tokens));
  }
  return static_cast<std::uint32_t>(*length);
}

std::vector<std::uint64_t> read_ids(simdjson::dom::object line) {
  simdjson::dom::array list;
  if (line["hash_ids"].get(list)) throw DecodeError("\"hash_ids\" must be an array of integers");
  std::vector<std::uint64_t> ids;
  ids.reserve(list.size() + 1);
  for (const simdjson::dom::element item : list) {
    const std::optional<std::uint64_t> id = integer_bits(item);
    if (!id) throw DecodeError("\"hash_ids\" must be an array of integers");
    ids.push_back(*id);
  }
  return ids;
}

TraceRequest read_request(simdjson::dom::element value, std::uint64_t line_number) {
  simdjson::dom::object line;
  if (value.get(line)) throw DecodeError("it is not a JSON object");
  TraceRequest request;
  if (std::string_view session; !line["session_id"].get(session)) request.session = hash_bytes(session);
  if (double delay_ms = 0; !line["delay"].get(delay_ms)) {
    request.delay_ms = delay_ms;
  } else if (line["timestamp"].get(request.timestamp_ms) || std::abs(request.timestamp_ms) > max_timestamp_ms) {
    throw DecodeError("\"timestamp\" must be a number of milliseconds");
  }
  request.input_length = read_length(line, "input_length", 1);
  request.output_length = read_length(line, "output_length", 0);
  request.hash_ids = read_ids(line);

  // Writers differ on whether a last, partial block has an id. One without is given an id of its own.
  const std::size_t needed = (request.input_length + trace_block_tokens - 1) / trace_block_tokens;
  if (request.hash_ids.size() + 1 < needed || request.hash_ids.size() > needed + 1) {
    throw DecodeError(fmt::format("{} input tokens need {} hash ids of {} tokens each, but there are {}",
                                  request.input_length, needed, trace_block_tokens, request.hash_ids.size()));
  }
  request.hash_ids.resize(needed, hash_bytes("a block without an id", line_number));
  return request;
}

/// SplitMix64.
std::uint64_t next_random(std::uint64_t& state) {
  std::uint64_t bits = state += 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace

Trace read_trace(const std::string& path) {
  LineReader reader(path);
  simdjson::dom::parser parser;
  Trace trace;
  while (const std::optional<Line> line = reader.next()) {
    try {
      if (line->too_long) throw DecodeError("it is too long");
      if (line->text.starts_with('[')) throw DecodeError("it starts a JSON array; `jq -c '.[]'` makes lines of one");
      simdjson::dom::element value;
      if (parser.parse(line->text.data(), line->text.size(), false).get(value)) {
        if (!line->unterminated || trace.empty()) throw DecodeError("it is not JSON");
        log::warn("{}: line {} is cut short and was left out", reader.name(), line->number);
        break;
      }
      trace.push_back(read_request(value, line->number));
    } catch (const DecodeError& error) {
      throw DecodeError(
          fmt::format("{}: line {} is not a Mooncake-format request: {}", reader.name(), line->number, error.what()));
    }
  }
  if (trace.empty()) throw DecodeError(fmt::format("{} holds no requests", reader.name()));
  put_in_order(trace);
  if (trace.back().timestamp_ms > max_span_ms) {
    throw DecodeError(fmt::format("{} spans over ten years; its timestamps must be milliseconds", reader.name()));
  }
  return trace;
}

void put_in_order(Trace& trace) {
  if (trace.empty()) return;
  std::ranges::stable_sort(trace, {}, &TraceRequest::timestamp_ms);
  const double start_ms = trace.front().timestamp_ms;
  for (TraceRequest& request : trace) request.timestamp_ms -= start_ms;
}

void fill_tokens(const TraceRequest& request, std::vector<Token>& tokens) {
  tokens.resize(request.hash_ids.size() * trace_block_tokens);
  Token* next = tokens.data();
  for (std::uint64_t id : request.hash_ids) {
    std::uint64_t state = next_random(id);
    for (std::uint32_t count = 0; count < trace_block_tokens; count += 4) {
      const std::uint64_t bits = next_random(state);
      for (int shift = 0; shift < 64; shift += 16) {
        *next++ = static_cast<Token>(((bits >> shift) & 0xffff) * vocabulary >> 16);
      }
    }
  }
  tokens.resize(request.input_length);
}

}  // namespace kvatlas
