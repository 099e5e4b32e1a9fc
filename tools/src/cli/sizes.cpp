#include "sizes.hpp"

#include <fmt/core.h>

#include <charconv>
#include <cmath>
#include <optional>
#include <stdexcept>

#include "base/text.hpp"

namespace kvatlas::cli {
namespace {

constexpr std::string_view prefixes = "KMGT";

std::optional<std::uint64_t> worth_of(std::string_view unit) {
  // Elsewhere "m" means minutes, and to Kubernetes it means a thousandth.
  if (unit == "m") return std::nullopt;
  if (unit.ends_with('B') || unit.ends_with('b')) unit.remove_suffix(1);
  if (unit.empty()) return 1;
  const bool binary = equal_ignoring_case(unit.substr(1), "i");
  if (!binary && unit.size() > 1) return std::nullopt;
  std::uint64_t worth = 1;
  for (const char prefix : prefixes) {
    worth *= binary ? 1024 : 1000;
    if (equal_ignoring_case(unit.substr(0, 1), {&prefix, 1})) return worth;
  }
  return std::nullopt;
}

}  // namespace

long double parse_size(const std::string& text) {
  const std::string_view digits = std::string_view(text).substr(0, text.find_first_not_of("0123456789."));
  const auto worth = worth_of(trimmed(std::string_view(text).substr(digits.size())));
  // A long double holds every 64-bit integer exactly.
  long double number = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), number);
  const bool is_number = error == std::errc() && end == digits.data() + digits.size();
  if (!is_number || !worth || (*worth == 1 && digits.find('.') != std::string_view::npos)) {
    throw std::invalid_argument(
        fmt::format("\"{}\" is not a whole number of 0 or more, or a size such as 64MiB or 2GB", text));
  }
  return std::round(number * *worth);
}

std::string size_text(std::uint64_t bytes) {
  std::size_t steps = 0;
  for (; bytes != 0 && bytes % 1024 == 0 && steps < prefixes.size(); ++steps) bytes /= 1024;
  return steps == 0 ? std::to_string(bytes) : fmt::format("{}{}iB", bytes, prefixes[steps - 1]);
}

}  // namespace kvatlas::cli
