#include "timeline.hpp"

#include <fmt/core.h>

#include <charconv>

namespace kvatlas::logs {
namespace {

using Seconds = std::chrono::duration<double>;

/// No log is 31 years long, so a larger number is a Unix time.
constexpr double least_unix_time_s = 1e9;
constexpr double most_time_s = 1e11;

double seconds_in(std::string_view unit) {
  return unit.empty() || unit == "s" ? 1 : unit == "ms" ? 1e-3 : unit == "m" ? 60 : unit == "h" ? 3600 : -1;
}

}  // namespace

std::string format_record_time(LogTime time, bool relative) {
  return relative ? fmt::format("{:.3f}s", Seconds(time.time_since_epoch()).count()) : format_log_time(time);
}

Timeline::Timeline(const std::string& until, double speed) : speed_(speed), end_time_(parse_log_time(until)) {
  if (until.empty() || end_time_) return;
  double number = 0;
  const auto [unit, error] = std::from_chars(until.data(), until.data() + until.size(), number);
  const double seconds = number * seconds_in(unit);
  if (error != std::errc() || seconds_in(unit) < 0 || !(seconds >= 0 && seconds < most_time_s)) {
    throw std::invalid_argument(fmt::format(
        "--until takes a time such as 2026-03-01T12:00:05Z, Unix seconds, or a span from the log's start such as "
        "1500ms, 90s, 5m or 2h; not \"{}\"",
        until));
  }
  const auto span = std::chrono::round<LogTime::duration>(Seconds(seconds));
  if (seconds >= least_unix_time_s) {
    end_time_ = LogTime(span);
  } else {
    end_offset_ = span;
  }
}

bool Timeline::admit(const LogRecord& record) {
  if (!record.time) {
    if ((end_time_ || end_offset_) && !first_) throw std::invalid_argument("--until needs a log with times");
    return true;
  }
  const LogTime time = *record.time;
  const bool new_clock = !first_ || relative_ != record.relative_time;
  if (end_time_ && record.relative_time && time < LogTime(std::chrono::seconds(std::int64_t(least_unix_time_s)))) {
    throw std::invalid_argument("this log's times count from its start, so --until takes a span such as 90s");
  }
  const LogTime origin = record.relative_time ? LogTime() : new_clock ? time : *first_;
  if ((end_time_ && time > *end_time_) || (end_offset_ && time - origin > *end_offset_)) return false;

  if (new_clock) {
    first_ = last_ = time;
    relative_ = record.relative_time;
    started_ = Clock::now();
  }
  last_ = std::max(last_, time);
  return true;
}

Time Timeline::due() const {
  if (speed_ == 0) return {};
  return started_ + std::chrono::duration_cast<Duration>(Seconds(std::min(duration_s() / speed_, least_unix_time_s)));
}

std::optional<std::string> Timeline::first_time() const {
  return first_ ? std::optional(format_record_time(*first_, relative_)) : std::nullopt;
}

std::optional<std::string> Timeline::last_time() const {
  return first_ ? std::optional(format_record_time(last_, relative_)) : std::nullopt;
}

double Timeline::duration_s() const { return first_ ? Seconds(last_ - *first_).count() : 0; }

}  // namespace kvatlas::logs
