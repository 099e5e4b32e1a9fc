// One line of an event log. docs/log-format.md gives the format.
#pragma once

#include <kvatlas/events/source.hpp>

#include <memory>

#include "base/decode_error.hpp"
#include "events/engine/engine_options.hpp"
#include "events/engine/skips.hpp"
#include "events/event_batch.hpp"
#include "log_time.hpp"

namespace kvatlas {

inline constexpr std::uint64_t log_format_version = 1;

struct LogRecord {
  enum class Kind : std::uint8_t { start, source, events, snapshot, gap, left, frames };

  Kind kind = Kind::start;
  std::optional<LogTime> time;
  /// The time counts from the start of the recording, as in Dynamo's logs, and not from 1970.
  bool relative_time = false;
  /// The model is empty if the recorder did not know it. In a record of frames, the worker may be empty too.
  SourceKey source;

  // source
  SourceInfo info;
  bool count_copies = false;

  // events and snapshot
  EventBatch events;

  // snapshot
  std::uint32_t part = 1;
  bool last_part = true;

  // left
  bool said_goodbye = false;

  // frames: one message of an engine, as it came
  std::optional<EngineKind> engine;
  std::string topic;
  std::string payload;

  /// The number of a frame or of a Dynamo event.
  std::optional<std::uint64_t> sequence;
  /// Why a Dynamo event cannot be used.
  std::optional<Skip> skip;
};

/// The line, without a line break. The record must have a time.
std::string encode_log_record(const LogRecord& record);

/// The log is of a later version than this program reads, so its other lines cannot be trusted to mean the same.
class UnknownLogVersion : public DecodeError {
 public:
  using DecodeError::DecodeError;
};

/// Reads our lines and those of Dynamo's recorder. Not thread-safe.
class LogDecoder {
 public:
  LogDecoder();
  ~LogDecoder();

  /// Appends the line's records, of which there is usually one. The line must be followed by LineReader::padding
  /// readable bytes. Throws DecodeError, and appends nothing, if it is damaged.
  void read(std::string_view line, std::vector<LogRecord>& records);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
