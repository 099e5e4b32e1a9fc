#include "trace_line.hpp"

#include <fmt/core.h>
#include <simdjson.h>
#include <kvatlas/events/hashing.hpp>

#include <cmath>

#include "base/decode_error.hpp"
#include "events/block_hashing.hpp"
#include "routing/select/block_ids.hpp"

namespace kvatlas {
namespace {

using simdjson::dom::element;
using Result = TraceLineParser::Result;

constexpr double max_time_ms = 1e14;
constexpr std::string_view dynamo_schema = "dynamo.request.trace.v1";

/// Data frames write integers as 512.0. Beyond 2^53 such a number may have been rounded.
std::optional<std::uint64_t> integer_bits(element item) {
  if (item.is_uint64()) return item.get_uint64().value_unsafe();
  if (item.is_int64()) return static_cast<std::uint64_t>(item.get_int64().value_unsafe());
  double number = 0;
  if (item.get(number) || number != std::floor(number) || std::abs(number) >= 0x1p53) return std::nullopt;
  return static_cast<std::uint64_t>(static_cast<std::int64_t>(number));
}

/// One field of an object. A field that is null counts as absent, and one of the wrong type throws DecodeError.
class Field {
 public:
  /// The first of the names that the object has.
  Field(element object, std::initializer_list<std::string_view> names) : name_(*names.begin()) {
    for (const std::string_view name : names) {
      if (element value; !object[name].get(value) && !value.is_null()) {
        name_ = name;
        value_ = value;
        return;
      }
    }
  }

  explicit operator bool() const { return value_.has_value(); }

  element object() const {
    if (!value_ || !value_->is_object()) refuse("an object");
    return *value_;
  }

  std::uint32_t count(std::uint32_t least, std::uint32_t most = max_trace_tokens) const {
    const std::optional<std::uint64_t> number = value_ ? integer_bits(*value_) : std::nullopt;
    if (!number || *number < least || *number > most) refuse(fmt::format("an integer from {} to {}", least, most));
    return static_cast<std::uint32_t>(*number);
  }

  std::optional<double> time() const {
    double number = 0;
    if (value_ && (value_->get(number) || std::abs(number) > max_time_ms)) refuse("a number of milliseconds");
    return value_ ? std::optional(number) : std::nullopt;
  }

  std::optional<double> duration() const {
    if (time().value_or(0) < 0) refuse("a number of milliseconds that is not negative");
    return time();
  }

  std::vector<std::uint64_t> ids() const {
    std::vector<std::uint64_t> ids;
    simdjson::dom::array list;
    if (!value_) return ids;
    if (value_->get(list)) refuse("an array of integers");
    ids.reserve(list.size() + 1);
    for (const element item : list) {
      const std::optional<std::uint64_t> id = integer_bits(item);
      if (!id) refuse("an array of integers");
      ids.push_back(*id);
    }
    return ids;
  }

  /// Empty unless it is a string.
  std::string_view text() const {
    std::string_view text;
    return value_ && !value_->get(text) ? text : std::string_view();
  }

  /// A number for a name, which may be a string or an integer. An empty string names nothing.
  std::optional<std::uint64_t> identity() const {
    if (!text().empty()) return hash_bytes(text());
    return value_ ? integer_bits(*value_) : std::nullopt;
  }

 private:
  [[noreturn]] void refuse(std::string_view expected) const {
    throw DecodeError(fmt::format("\"{}\" must be {}", name_, expected));
  }

  std::string_view name_;
  std::optional<element> value_;
};

void set_timestamp(TraceLine& line, std::optional<double> timestamp) {
  line.has_timestamp = timestamp.has_value();
  line.request.timestamp_ms = timestamp.value_or(0);
}

void set_output(TraceLine& line, const Field& length) {
  line.has_output_length = static_cast<bool>(length);
  if (length) line.request.output_length = length.count(0);
}

/// What `serve --trace-out` adds to Mooncake's fields. The line can be read without it, so a later version is ignored.
void read_recorded_details(element details, TraceLine& line) {
  if (Field(details, {"version"}).identity() != trace_details_version) return;
  line.dialect = Dialect::kvatlas;
  line.request.id_tokens = tokens_per_trace_id;
  line.request.block_size = Field(details, {"block_size"}).count(1, max_block_size);
  line.request.block_ids = Field(details, {"block_ids"}).ids();
  line.cached_tokens = Field(details, {"cached_tokens"}).count(0, UINT32_MAX);
  line.duration_ms = Field(details, {"duration_ms"}).duration();
  if (Field(details, {"output_unknown"})) line.has_output_length = false;
}

/// Mooncake's format, and those that add fields to it. The second names are those that Dynamo also accepts.
void read_mooncake(element object, TraceLine& line) {
  const Field input(object, {"input_length", "input_tokens"});
  if (!input && Field(object, {"text_input", "messages", "payload"})) {
    throw DecodeError("it holds a prompt's text, and the simulator needs \"input_length\" and \"hash_ids\"");
  }
  line.request.input_length = input.count(1);
  set_output(line, Field(object, {"output_length", "output_tokens"}));
  set_timestamp(line, Field(object, {"timestamp", "created_time"}).time());
  line.request.hash_ids = Field(object, {"hash_ids"}).ids();
  line.session = Field(object, {"session_id"}).identity();
  if (line.session) line.request.delay_ms = Field(object, {"delay", "delay_ms"}).duration();
  if (line.session || !line.has_timestamp) line.dialect = Dialect::aiperf;

  line.chat_id = Field(object, {"chat_id"}).identity();
  line.parent_chat_id = Field(object, {"parent_chat_id"}).identity();
  if (line.chat_id && (line.parent_chat_id || Field(object, {"turn"}))) line.dialect = Dialect::bailian;
  if (const Field details(object, {"kvatlas"}); details) read_recorded_details(details.object(), line);
}

Result read_dynamo_event(element event, TraceLine& line) {
  const Field type(event, {"event_type"});
  const Field metrics(event, {"request"});
  if (type ? type.text() != "request_end" : !metrics) return Result::other_event;
  const element request = metrics.object();
  const Field replay(request, {"replay"});
  if (!replay) return Result::request_without_replay;

  line.dialect = Dialect::dynamo;
  line.request.id_tokens = Field(replay.object(), {"trace_block_size"}).count(1, max_block_size);
  line.request.input_length = Field(replay.object(), {"input_length"}).count(1);
  line.request.hash_ids = Field(replay.object(), {"input_sequence_hashes"}).ids();
  set_output(line, Field(request, {"output_tokens"}));
  const std::optional<double> received = Field(request, {"request_received_ms"}).time();
  const std::optional<double> ended = Field(event, {"event_time_unix_ms"}).time();
  set_timestamp(line, received ? received : ended);
  line.duration_ms = Field(request, {"total_time_ms"}).duration();
  if (!line.duration_ms && received && ended) line.duration_ms = std::max(*ended - *received, 0.0);
  if (const Field agent(event, {"agent_context"}); agent) {
    line.session = Field(agent.object(), {"session_id"}).identity();
  }
  return Result::request;
}

}  // namespace

struct TraceLineParser::Json {
  simdjson::dom::parser parser;
};

TraceLineParser::TraceLineParser() : json_(std::make_unique<Json>()) {}
TraceLineParser::~TraceLineParser() = default;

Result TraceLineParser::parse(const Line& text, TraceLine& line) {
  if (text.too_long) throw DecodeError("it is too long");
  if (text.text.starts_with('[')) throw DecodeError("it starts a JSON array; `jq -c '.[]'` makes lines of one");
  element object;
  if (json_->parser.parse(text.text.data(), text.text.size(), false).get(object)) return Result::not_json;
  if (!object.is_object()) throw DecodeError("it is not a JSON object");
  line = {.number = text.number, .request = {.id_tokens = 0}};

  // Dynamo's file sinks wrap each record in an "event", and its other sinks do not.
  const element event = object["event"].is_object() ? object["event"].value_unsafe() : object;
  const std::string_view schema = Field(event, {"schema"}).text();
  Result result = Result::request;
  if (schema == dynamo_schema) {
    result = read_dynamo_event(event, line);
  } else if (schema.starts_with("dynamo.")) {
    throw DecodeError(fmt::format("of Dynamo's schemas only {} can be read, not {:.64}", dynamo_schema, schema));
  } else {
    read_mooncake(object, line);
  }
  line.has_ids = !line.request.hash_ids.empty();
  return result;
}

}  // namespace kvatlas
