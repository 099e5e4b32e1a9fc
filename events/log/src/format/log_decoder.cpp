#include <fmt/core.h>
#include <openssl/evp.h>
#include <simdjson.h>

#include <algorithm>
#include <limits>

#include "base/line_reader.hpp"
#include "events/dynamo/router_event.hpp"
#include "log_names.hpp"
#include "log_record.hpp"

namespace kvatlas {
namespace {

namespace dom = simdjson::dom;
using Kind = LogRecord::Kind;

static_assert(LineReader::padding >= simdjson::SIMDJSON_PADDING);

/// Keeps every difference of two times within 64 bits of nanoseconds.
constexpr std::uint64_t max_timestamp_ms = std::uint64_t{1} << 42;

template <typename T>
T as(dom::element value, std::string_view name) {
  if constexpr (std::is_same_v<T, std::uint32_t>) {
    const auto number = as<std::uint64_t>(value, name);
    if (number <= std::numeric_limits<T>::max()) return static_cast<T>(number);
    throw DecodeError(fmt::format("\"{}\" is too large", name));
  } else {
    T result{};
    if (value.get(result) == simdjson::SUCCESS) return result;
    const char* wanted = std::is_same_v<T, std::uint64_t>      ? "an unsigned integer"
                         : std::is_same_v<T, bool>             ? "true or false"
                         : std::is_same_v<T, std::string_view> ? "a string"
                         : std::is_same_v<T, dom::array>       ? "an array"
                                                               : "an object";
    throw DecodeError(fmt::format("expected {} in \"{}\"", wanted, name));
  }
}

/// Nothing if it is absent or null.
template <typename T>
std::optional<T> maybe(dom::object object, std::string_view name) {
  dom::element value;
  if (object[name].get(value) != simdjson::SUCCESS || value.is_null()) return std::nullopt;
  return as<T>(value, name);
}

template <typename T>
T field(dom::object object, std::string_view name) {
  if (const auto value = maybe<T>(object, name)) return *value;
  throw DecodeError(fmt::format("\"{}\" is missing", name));
}

bool has(dom::object object, std::string_view name) { return object[name].error() == simdjson::SUCCESS; }

template <typename Enum, std::size_t count>
Enum word(dom::object object, std::string_view name, const std::array<std::string_view, count>& words) {
  const auto text = field<std::string_view>(object, name);
  const auto found = std::ranges::find(words, text);
  if (found == words.end()) throw DecodeError(fmt::format("unknown {} \"{:.40}\"", name, text));
  return static_cast<Enum>(found - words.begin());
}

template <typename T>
void read_tiers(dom::object object, std::string_view name, std::array<T, tier_count>& values) {
  const auto array = maybe<dom::array>(object, name);
  if (!array) return;
  if (array->size() != tier_count) throw DecodeError(fmt::format("\"{}\" needs one number for each tier", name));
  std::size_t tier = 0;
  for (const dom::element value : *array) values[tier++] = as<T>(value, name);
}

std::string from_base64(std::string_view text) {
  std::string bytes(text.size() / 4 * 3 + 3, '\0');
  const int size = EVP_DecodeBlock(reinterpret_cast<unsigned char*>(bytes.data()),
                                   reinterpret_cast<const unsigned char*>(text.data()), static_cast<int>(text.size()));
  const int filler = text.ends_with("==") ? 2 : text.ends_with("=") ? 1 : 0;
  if (size < filler) throw DecodeError("\"payload_b64\" is not base64");
  bytes.resize(size - filler);
  return bytes;
}

void check_version(dom::object line) {
  if (field<std::string_view>(line, "format") != log_format_name) throw DecodeError("unknown \"format\"");
  const auto version = field<std::uint64_t>(line, "version");
  if (version != log_format_version) {
    throw UnknownLogVersion(fmt::format("the log has version {} and this program reads version {}; upgrade kvatlas",
                                        version, log_format_version));
  }
}

void read_source(dom::object line, LogRecord& record) {
  SourceInfo& info = record.info;
  info.block_size = field<std::uint32_t>(line, "block_size");
  record.count_copies = maybe<bool>(line, "count_copies").value_or(false);
  read_tiers(line, "capacity_blocks", info.capacity_blocks);
  read_tiers(line, "group_blocks", info.group_blocks);
  read_tiers(line, "needs_resume_points", info.needs_resume_points);
  info.history_complete = maybe<bool>(line, "history_complete").value_or(true);
  info.url = maybe<std::string_view>(line, "url").value_or("");
  validate(info);
}

void read_frames(dom::object line, LogRecord& record) {
  if (const auto engine = maybe<std::string_view>(line, "engine")) record.engine = parse_engine_kind(*engine);
  record.topic = maybe<std::string_view>(line, "topic").value_or("");
  record.sequence = field<std::uint64_t>(line, "seq");
  record.payload = from_base64(field<std::string_view>(line, "payload_b64"));
}

LogRecord from_dynamo(const RouterEvent& event, std::optional<std::uint64_t> timestamp_ms) {
  if (timestamp_ms > max_timestamp_ms) throw DecodeError("\"timestamp\" is too large");
  LogRecord record{.kind = Kind::events, .relative_time = true, .sequence = event.event_id, .skip = event.skip};
  if (timestamp_ms) record.time = LogTime(std::chrono::milliseconds(*timestamp_ms));
  record.source.worker = event.worker;
  record.source.dp_rank = event.dp_rank;
  if (event.skip == Skip::malformed_event) {
    throw DecodeError("the event lacks its data, blocks or block_hashes, or has a hash that is not a 64-bit integer");
  }
  event.play(record.events);
  return record;
}

}  // namespace

class LogDecoder::Impl {
 public:
  void read(std::string_view text, std::vector<LogRecord>& records) {
    // Dynamo's own lines start like this, and are not worth parsing twice.
    if (text.starts_with("{\"timestamp\":")) return read_dynamo_line(text, records);

    dom::object line;
    if (const auto error = parser_.parse(text.data(), text.size(), false).get(line)) {
      throw DecodeError(error == simdjson::INCORRECT_TYPE ? "not a JSON object" : "not valid JSON");
    }
    if (has(line, "kind")) {
      // A capture may hold the requests that caused its frames.
      if (field<std::string_view>(line, "kind") != "request") records.push_back(read_record(line));
    } else if (has(line, "timestamp") && has(line, "event")) {
      read_dynamo_line(text, records);
    } else if (has(line, "worker_id")) {
      dynamo_.read_message(text, [&](const RouterEvent& event) { records.push_back(from_dynamo(event, {})); });
    } else {
      throw DecodeError("not a line of a kvatlas log or of a Dynamo recorder log");
    }
  }

 private:
  void read_dynamo_line(std::string_view text, std::vector<LogRecord>& records) {
    dynamo_.read_log_line(text, [&](std::uint64_t timestamp_ms, const RouterEvent& event) {
      records.push_back(from_dynamo(event, timestamp_ms));
    });
  }

  LogRecord read_record(dom::object line) {
    LogRecord record{.kind = word<Kind>(line, "kind", log_kind_names)};
    if (record.kind == Kind::start) check_version(line);
    if (const auto time = maybe<std::string_view>(line, "time")) {
      record.time = parse_log_time(*time);
      if (record.time < LogTime() || record.time > LogTime(std::chrono::milliseconds(max_timestamp_ms))) {
        throw DecodeError("\"time\" is not an RFC 3339 time between 1970 and 2109");
      }
    }
    if (record.kind == Kind::start) return record;

    SourceKey& key = record.source;
    key.model = maybe<std::string_view>(line, "model").value_or("");
    if (const auto group = maybe<std::string_view>(line, "routing_group")) key.routing_group = *group;
    key.worker = record.kind == Kind::frames ? maybe<std::string_view>(line, "worker").value_or("")
                                             : field<std::string_view>(line, "worker");
    key.dp_rank = maybe<std::uint32_t>(line, "dp_rank").value_or(0);

    if (record.kind == Kind::source) read_source(line, record);
    if (record.kind == Kind::frames) read_frames(line, record);
    if (record.kind == Kind::left) record.said_goodbye = maybe<bool>(line, "said_goodbye").value_or(false);
    if (record.kind == Kind::snapshot) {
      record.part = maybe<std::uint32_t>(line, "part").value_or(1);
      record.last_part = maybe<bool>(line, "last_part").value_or(true);
    }
    if (record.kind == Kind::events || record.kind == Kind::snapshot) {
      for (const dom::element event : field<dom::array>(line, "events")) {
        read_event(as<dom::object>(event, "events"), record.events);
      }
    }
    return record;
  }

  void read_event(dom::object event, EventBatch& out) {
    enum class EventKind : std::uint8_t { stored, stored_by_name, removed, cleared };
    static constexpr std::array<std::string_view, 4> kinds{"stored", "stored_by_name", "removed", "cleared"};
    const auto kind = word<EventKind>(event, "kind", kinds);
    if (kind == EventKind::cleared) return out.cleared();

    const auto tier = word<Tier>(event, "tier", log_tier_names);
    names_.clear();
    for (const dom::element name : field<dom::array>(event, "names")) {
      names_.push_back(BlockName{as<std::uint64_t>(name, "names")});
    }
    if (kind == EventKind::removed) return out.removed(tier, names_);
    if (kind == EventKind::stored_by_name) return out.stored_by_name(tier, names_);

    std::optional<BlockName> parent;
    if (const auto name = maybe<std::uint64_t>(event, "parent")) parent = BlockName{*name};
    const auto hashes = field<dom::array>(event, "hashes");
    if (static_cast<std::size_t>(std::distance(hashes.begin(), hashes.end())) != names_.size()) {
      throw DecodeError(R"("names" and "hashes" differ in length)");
    }
    const std::span<StoredBlock> blocks = out.add_stored(tier, parent, names_.size());
    std::size_t i = 0;
    for (const dom::element hash : hashes) {
      blocks[i] = {names_[i], LocalHash{as<std::uint64_t>(hash, "hashes")}};
      ++i;
    }
  }

  dom::parser parser_;
  RouterEventDecoder dynamo_;
  std::vector<BlockName> names_;
};

LogDecoder::LogDecoder() : impl_(std::make_unique<Impl>()) {}
LogDecoder::~LogDecoder() = default;

void LogDecoder::read(std::string_view line, std::vector<LogRecord>& records) {
  const std::size_t before = records.size();
  try {
    impl_->read(line, records);
  } catch (const DecodeError&) {
    records.resize(before);
    throw;
  } catch (const std::invalid_argument& error) {
    throw DecodeError(error.what());
  }
}

}  // namespace kvatlas
