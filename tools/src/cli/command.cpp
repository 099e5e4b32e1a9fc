#include "tools/cli/command.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <stdexcept>

#include "base/environment.hpp"

namespace kvatlas::cli {
namespace {

template <typename Number>
using Unit = std::pair<std::string_view, Number>;

constexpr std::array<Unit<std::uint64_t>, 5> size_units{
    {{"TiB", 1ULL << 40}, {"GiB", 1ULL << 30}, {"MiB", 1ULL << 20}, {"KiB", 1ULL << 10}, {"", 1}}};
constexpr std::array<Unit<double>, 5> time_units{{{"ms", 0.001}, {"s", 1}, {"m", 60}, {"h", 3600}, {"", 1}}};
constexpr std::array<Unit<double>, 1> no_units{{{"", 1}}};
constexpr double max_duration_s = 1e9;

/// Splits `text` into a number and the worth of its unit.
template <typename Number>
std::pair<Number, Number> parse_number(const std::string& text, const auto& units, const char* expected) {
  Number number{};
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const auto unit = std::ranges::find(units, std::string_view(rest), &Unit<Number>::first);
  if (error != std::errc() || unit == units.end() || !std::isfinite(static_cast<double>(number))) {
    throw std::invalid_argument(fmt::format("\"{}\" is not {}", text, expected));
  }
  return {number, unit->second};
}

bool parse_truth(const std::string& text) {
  if (text == "true" || text == "1" || text == "yes" || text == "on") return true;
  if (text == "false" || text == "0" || text == "no" || text == "off") return false;
  throw std::invalid_argument(fmt::format("\"{}\" is not true or false", text));
}

std::vector<std::string> split_at_commas(const std::vector<std::string>& values) {
  std::vector<std::string> parts;
  for (const std::string& value : values) {
    for (std::size_t start = 0; start <= value.size();) {
      const std::size_t end = std::min(value.find(',', start), value.size());
      std::string part = value.substr(start, end - start);
      part.erase(part.find_last_not_of(' ') + 1).erase(0, part.find_first_not_of(' '));
      if (!part.empty()) parts.push_back(std::move(part));
      start = end + 1;
    }
  }
  return parts;
}

}  // namespace

Option& Option::required() {
  required_ = true;
  return *this;
}

Option& Option::range(double least, double most) {
  least_ = least;
  most_ = most;
  return *this;
}

Option& Option::choices(std::vector<std::string> words) {
  choices_ = std::move(words);
  help_ += fmt::format(": {}", fmt::join(choices_, ", "));
  return *this;
}

Option& Option::comma_separated() {
  comma_separated_ = true;
  return *this;
}

Option& Option::from_environment() {
  from_environment_ = true;
  return *this;
}

void Option::check_range(double value) const {
  if (value < least_) throw std::invalid_argument(fmt::format("{} is too small; the least is {}", value, least_));
  if (value > most_) throw std::invalid_argument(fmt::format("{} is too large; the most is {}", value, most_));
}

void Option::set(const std::vector<std::string>& values, const std::string& origin) {
  try {
    if (kind_ != Kind::list && values.size() != 1) throw std::invalid_argument("it takes one value");
    for (const std::string& value : comma_separated_ ? split_at_commas(values) : values) {
      if (!choices_.empty() && std::ranges::find(choices_, value) == choices_.end()) {
        throw std::invalid_argument(fmt::format("\"{}\" is not one of {}", value, fmt::join(choices_, ", ")));
      }
      store_(value);
      given_ = true;
    }
  } catch (const std::exception& error) {
    throw std::invalid_argument(fmt::format("{}: {}", origin, error.what()));
  }
}

Option& Command::add(Option::Kind kind, std::string name, const char* value_name, std::string help) {
  Option& option = entries_.emplace_back(Entry{{}, heading_}).option;
  option.kind_ = kind;
  option.name_ = std::move(name);
  option.value_name_ = value_name;
  option.help_ = std::move(help);
  return option;
}

Option& Command::option(const char* name, std::string& value, const char* value_name, const char* help) {
  Option& option = add(Option::Kind::single, name, value_name, help);
  option.default_ = value;
  option.store_ = [&value](const std::string& text) { value = text; };
  return option;
}

Option& Command::option(const char* name, std::vector<std::string>& values, const char* value_name, const char* help) {
  Option& option = add(Option::Kind::list, name, value_name, help);
  option.default_ = fmt::format("{}", fmt::join(values, ","));
  option.store_ = [&values, &option](const std::string& text) {
    if (!option.given_) values.clear();
    values.push_back(text);
  };
  return option;
}

Option& Command::option(const char* name, double& value, const char* value_name, const char* help) {
  Option& option = add(Option::Kind::single, name, value_name, help);
  if (value != 0) option.default_ = fmt::format("{}", value);
  option.store_ = [&value, &option](const std::string& text) {
    value = parse_number<double>(text, no_units, "a number").first;
    option.check_range(value);
  };
  return option;
}

Option& Command::whole_number(const char* name, std::uint64_t initial, std::uint64_t most, const char* value_name,
                              const char* help, std::function<void(std::uint64_t)> store) {
  Option& option = add(Option::Kind::single, name, value_name, help);
  if (initial != 0) {
    const bool in_bytes = option.name_.ends_with("-bytes");
    const auto unit = std::ranges::find_if(
        size_units, [&](const auto& each) { return each.second == 1 || (in_bytes && initial % each.second == 0); });
    option.default_ = fmt::format("{}{}", initial / unit->second, unit->first);
  }
  option.store_ = [store = std::move(store), most, &option](const std::string& text) {
    const auto [number, unit] = parse_number<std::uint64_t>(text, size_units, "a whole number of 0 or more");
    option.check_range(static_cast<double>(number) * static_cast<double>(unit));
    if (number > most / unit) throw std::invalid_argument(fmt::format("{} is too large; the most is {}", text, most));
    store(number * unit);
  };
  return option;
}

Option& Command::duration(const char* name, Seconds initial, const char* value_name, const char* help,
                          std::function<void(Seconds)> store) {
  Option& option = add(Option::Kind::single, name, value_name, help).range(0, max_duration_s);
  if (initial.count() != 0) option.default_ = fmt::format("{}s", initial.count());
  option.store_ = [store = std::move(store), &option](const std::string& text) {
    const auto [number, unit] = parse_number<double>(text, time_units, "a time such as 250ms, 30s, 5m or 1h");
    option.check_range(number * unit);
    store(Seconds(std::min(number * unit, max_duration_s)));
  };
  return option;
}

Option& Command::flag(const char* name, bool& value, const char* help) {
  Option& option = add(Option::Kind::flag, name, "", help);
  option.store_ = [&value](const std::string& text) { value = parse_truth(text); };
  return option;
}

void Command::secret(const char* name, std::string& value, const char* help) {
  Option& option = add(Option::Kind::single, fmt::format("{}-file", name), "FILE", help).from_environment();
  option.store_ = [&value](const std::string& path) { value = read_secret_file(path); };
  secrets_.emplace_back(&value, &option);
}

void Command::service(std::vector<std::string> tables) {
  service_tables_ = std::move(tables);
  option("--config", config_path_, "FILE", "A TOML file of settings; flags and KVATLAS_* variables win over it");
}

}  // namespace kvatlas::cli
