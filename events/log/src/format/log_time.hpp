#pragma once

#include <chrono>
#include <optional>
#include <string>
#include <string_view>

namespace kvatlas {

/// A moment on the wall clock, as event logs keep it.
using LogTime = std::chrono::sys_time<std::chrono::microseconds>;

LogTime log_time_now();

/// RFC 3339 in UTC, such as "2026-03-01T12:00:05.250000Z".
std::string format_log_time(LogTime time);

/// Reads RFC 3339. A space may stand for the T, the seconds may be left out, and no zone means UTC.
std::optional<LogTime> parse_log_time(std::string_view text);

}  // namespace kvatlas
