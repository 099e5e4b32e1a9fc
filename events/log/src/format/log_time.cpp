#include "log_time.hpp"

#include <fmt/core.h>

#include "base/time.hpp"

namespace kvatlas {
namespace {

namespace chrono = std::chrono;

/// Takes pieces off the front of a text, and remembers whether each was there.
struct Scanner {
  std::string_view rest;
  bool good = true;

  bool take(std::string_view any_of) {
    if (rest.empty() || any_of.find(rest.front()) == std::string_view::npos) return false;
    rest.remove_prefix(1);
    return true;
  }
  void expect(std::string_view any_of) { good &= take(any_of); }
  bool at_digit() const { return !rest.empty() && rest.front() >= '0' && rest.front() <= '9'; }

  int number(int digits, int most) {
    int value = 0;
    for (; digits > 0 && at_digit(); --digits, rest.remove_prefix(1)) value = value * 10 + (rest.front() - '0');
    good &= digits == 0 && value <= most;
    return value;
  }

  chrono::minutes hours_and_minutes() {
    const chrono::hours hours(number(2, 23));
    take(":");
    return hours + chrono::minutes(number(2, 59));
  }
};

}  // namespace

LogTime log_time_now() { return LogTime(chrono::floor<chrono::microseconds>(unix_time())); }

std::string format_log_time(LogTime time) {
  const auto day = chrono::floor<chrono::days>(time);
  const chrono::year_month_day date(day);
  const chrono::hh_mm_ss clock(time - day);
  return fmt::format("{:04}-{:02}-{:02}T{:02}:{:02}:{:02}.{:06}Z", static_cast<int>(date.year()),
                     static_cast<unsigned>(date.month()), static_cast<unsigned>(date.day()), clock.hours().count(),
                     clock.minutes().count(), clock.seconds().count(), clock.subseconds().count());
}

std::optional<LogTime> parse_log_time(std::string_view text) {
  Scanner scanner{text};
  const chrono::year year(scanner.number(4, 9999));
  scanner.expect("-");
  const chrono::month month(scanner.number(2, 12));
  scanner.expect("-");
  const chrono::year_month_day date = year / month / scanner.number(2, 31);
  scanner.expect("Tt ");
  if (!date.ok()) return std::nullopt;

  LogTime time = chrono::sys_days(date) + scanner.hours_and_minutes();
  if (scanner.take(":")) time += chrono::seconds(scanner.number(2, 60));
  if (scanner.take(".")) {
    for (int unit = 100'000; scanner.at_digit(); unit /= 10) time += chrono::microseconds(scanner.number(1, 9) * unit);
  }
  if (scanner.take("+")) {
    time -= scanner.hours_and_minutes();
  } else if (scanner.take("-")) {
    time += scanner.hours_and_minutes();
  } else {
    scanner.take("Zz");
  }
  return scanner.good && scanner.rest.empty() ? std::optional(time) : std::nullopt;
}

}  // namespace kvatlas
