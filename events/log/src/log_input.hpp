// The records of several log files as one stream. Damaged lines are reported on standard error and skipped.
//
// Files with wall-clock times are merged by time. The others, such as Dynamo's, are read one after another, in the
// order given, except that the files of one rotation (kv.jsonl, kv1.jsonl, ... kv10.jsonl) go by their numbers.
#pragma once

#include "format/log_record.hpp"

namespace kvatlas::logs {

struct InputTotals {
  std::uint64_t lines = 0;
  std::uint64_t damaged_lines = 0;
  /// Files whose writer was interrupted.
  std::uint64_t torn_files = 0;
};

class LogInput {
 public:
  /// "-" is standard input. Throws std::runtime_error if a file cannot be read or is of a later version.
  explicit LogInput(const std::vector<std::string>& paths);
  ~LogInput();

  /// Null at the end. Valid until the next call. Relative times go on from one file to the next.
  const LogRecord* next();

  /// Where the latest record came from, as FILE:LINE.
  std::string place() const;
  /// Reports the latest record's line as damaged.
  void reject(std::string_view why);

  const InputTotals& totals() const { return totals_; }
  /// From 0 to 1; nothing if any input is a pipe.
  std::optional<double> progress() const;

 private:
  struct File;

  bool advance(File& file);
  bool read_line(File& file);
  void report(const File& file, std::string_view why);
  void schedule(File& file);

  LogDecoder decoder_;
  InputTotals totals_;
  std::vector<std::unique_ptr<File>> files_;
  /// A heap of the files that have a record ready, the next one on top.
  std::vector<File*> ready_;
  File* current_ = nullptr;
  LogTime last_relative_time_;
};

}  // namespace kvatlas::logs
