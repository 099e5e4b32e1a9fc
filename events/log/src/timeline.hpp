// Decides where a replay ends (--until) and when each record is played (--speed).
#pragma once

#include "base/time.hpp"
#include "format/log_record.hpp"

namespace kvatlas::logs {

/// RFC 3339, or seconds for a log whose times count from its start.
std::string format_record_time(LogTime time, bool relative);

class Timeline {
 public:
  /// `until` is as --until takes it, or empty. A `speed` of 0 never waits. Throws std::invalid_argument.
  Timeline(const std::string& until, double speed);

  /// Moves on to the record's time, unless that is past the end. Throws std::invalid_argument if the end is of a kind
  /// that the record's time cannot be compared with.
  bool admit(const LogRecord& record);
  /// When the record that was last admitted should be played.
  Time due() const;

  /// The times of the first and last admitted records, or nothing if the records have no times.
  std::optional<std::string> first_time() const;
  std::optional<std::string> last_time() const;
  double duration_s() const;

 private:
  const double speed_;
  std::optional<LogTime> end_time_;
  std::optional<LogTime::duration> end_offset_;

  std::optional<LogTime> first_;
  LogTime last_;
  bool relative_ = false;
  Time started_;
};

}  // namespace kvatlas::logs
