#include "tools/cli/command.hpp"

#include <fmt/format.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <array>
#include <charconv>
#include <cmath>
#include <map>
#include <stdexcept>

#include "base/environment.hpp"
#include "base/standard_error.hpp"
#include "base/text.hpp"
#include "service/config_file.hpp"
#include "sizes.hpp"
#include "suggestions.hpp"

namespace kvatlas::cli {
namespace {

using Unit = std::pair<std::string_view, double>;

constexpr std::array<Unit, 5> time_units{{{"ms", 0.001}, {"s", 1}, {"m", 60}, {"h", 3600}, {"", 1}}};
constexpr std::array<Unit, 1> no_units{{{"", 1}}};
constexpr double max_duration_s = 1e9;
constexpr int exit_failure = 1;
constexpr int exit_usage = 2;

/// Splits `text` into a number and the worth of its unit.
std::pair<double, double> parse_number(const std::string& text, const auto& units, const char* expected) {
  double number = 0;
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  const auto unit = std::ranges::find(units, std::string_view(rest), &Unit::first);
  if (error != std::errc() || unit == units.end() || !std::isfinite(number)) {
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
    for (std::string& part : CLI::detail::split(value, ',')) {
      if (!CLI::detail::trim(part, " ").empty()) parts.push_back(part);
    }
  }
  return parts;
}

struct Registered {
  const char* summary;
  void (*declare)(Command&);
};

std::map<std::string, Registered>& registry() {
  static std::map<std::string, Registered> commands;
  return commands;
}

std::string config_key(const CLI::Option& flag) {
  return CLI::detail::find_and_replace(flag.get_single_name(), "-", "_");
}

std::string variable_name(const CLI::Option& flag) {
  std::string name = "KVATLAS_";
  for (const char c : config_key(flag)) name += static_cast<char>(std::toupper(c));
  return name;
}

std::string label(const CLI::Option& flag) { return flag.get_positional() ? flag.get_type_name() : flag.get_name(); }

/// A name of two words is nested under its first word, which the first such command creates.
CLI::App& add_subcommand(CLI::App& program, const std::string& name, const char* summary) {
  const std::size_t space = name.find(' ');
  if (space == std::string::npos) return *program.add_subcommand(name, summary);
  const std::string family = name.substr(0, space);
  const auto found = program.get_subcommands([&](CLI::App* app) { return app->get_name() == family; });
  CLI::App* parent = found.empty() ? program.add_subcommand(family, summary)->require_subcommand(1) : found[0];
  return *parent->add_subcommand(name.substr(space + 1), summary);
}

/// Such as "; did you mean --listen?", for the first word of the command line that is nearly one that would be
/// understood.
std::string suggestion_for_extras(const CLI::App& app) {
  if (const auto chosen = app.get_subcommands(); !chosen.empty()) return suggestion_for_extras(*chosen.front());
  std::vector<std::string> known;
  for (const CLI::Option* flag : app.get_options()) {
    for (const std::string& name : flag->get_lnames()) known.push_back("--" + name);
  }
  for (const CLI::App* command : app.get_subcommands({})) known.push_back(command->get_name());
  for (const std::string& word : app.remaining()) {
    if (std::string hint = suggestion(word.substr(0, word.find('=')), known); !hint.empty()) return hint;
  }
  return {};
}

std::string advice(const std::string& hint, const std::string& command) {
  return hint.empty() ? fmt::format("; see `{} --help`", command) : hint;
}

/// An error may quote a name that someone else chose, so each of its lines is escaped.
void print_error(const std::string& text) {
  for (const std::string& line : CLI::detail::split(text, '\n')) standard_error::write(printable(line) + '\n');
}

}  // namespace

Option& Option::range(double least, double most) {
  least_ = least;
  most_ = most;
  return *this;
}

Option& Option::choices(std::vector<std::string> words) {
  choices_ = std::move(words);
  flag_->description(fmt::format("{}: {}", flag_->get_description(), fmt::join(choices_, ", ")));
  return *this;
}

void Option::check_range(double value) const {
  if (value < least_) throw std::invalid_argument(fmt::format("{} is too small; the least is {}", value, least_));
  if (value > most_) throw std::invalid_argument(fmt::format("{} is too large; the most is {}", value, most_));
}

void Option::set(const std::vector<std::string>& values, const std::string& origin) {
  try {
    const bool is_list = flag_->get_multi_option_policy() == CLI::MultiOptionPolicy::TakeAll;
    if (!is_list && values.size() != 1) throw std::invalid_argument("it takes one value");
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

Command::Command(CLI::App& app, std::string name, void (*declare)(Command&)) : app_(app), name_(std::move(name)) {
  declare(*this);
  for (const Option& option : options_) {
    const std::string note = option.required_ ? "required" : "default: " + option.default_;
    if (!option.required_ && option.default_.empty()) continue;
    option.flag_->description(fmt::format("{} ({})", option.flag_->get_description(), note));
  }
}

void Command::heading(const std::string& text) { app_.option_defaults()->group(text); }
void Command::footer(const std::string& text) { app_.footer(text); }

Option& Command::add(CLI::Option* flag, const char* help, std::string default_text) {
  Option& option = options_.emplace_back();
  option.flag_ = flag->description(help);
  option.default_ = std::move(default_text);
  return option;
}

Option& Command::option(const char* name, std::string& value, const char* value_name, const char* help) {
  Option& option = add(app_.add_option(name)->type_name(value_name), help, value);
  option.store_ = [&value](const std::string& text) { value = text; };
  return option;
}

Option& Command::option(const char* name, std::vector<std::string>& values, const char* value_name, const char* help) {
  CLI::Option* flag = app_.add_option(name)->type_name(value_name);
  if (flag->get_positional()) flag->expected(1, -1)->allow_extra_args();
  Option& option = add(flag->take_all(), help, fmt::format("{}", fmt::join(values, ",")));
  option.store_ = [&values, &option](const std::string& text) {
    if (!option.given_) values.clear();
    values.push_back(text);
  };
  return option;
}

Option& Command::option(const char* name, double& value, const char* value_name, const char* help) {
  Option& option = add(app_.add_option(name)->type_name(value_name), help);
  if (value != 0) option.default_ = fmt::format("{}", value);
  option.store_ = [&value, &option](const std::string& text) {
    value = parse_number(text, no_units, "a number").first;
    option.check_range(value);
  };
  return option;
}

Option& Command::whole_number(const char* name, std::uint64_t initial, std::uint64_t most, const char* value_name,
                              const char* help, std::function<void(std::uint64_t)> store) {
  Option& option = add(app_.add_option(name)->type_name(value_name), help);
  if (initial != 0)
    option.default_ = std::string_view(name).ends_with("-bytes") ? size_text(initial) : std::to_string(initial);
  option.store_ = [store = std::move(store), most, &option](const std::string& text) {
    const long double number = parse_size(text);
    option.check_range(static_cast<double>(number));
    if (number > most) throw std::invalid_argument(fmt::format("{} is too large; the most is {}", text, most));
    store(static_cast<std::uint64_t>(number));
  };
  return option;
}

Option& Command::duration(const char* name, Seconds initial, const char* value_name, const char* help,
                          std::function<void(Seconds)> store) {
  Option& option = add(app_.add_option(name)->type_name(value_name), help).range(0, max_duration_s);
  if (initial.count() != 0) option.default_ = fmt::format("{}s", initial.count());
  option.store_ = [store = std::move(store), &option](const std::string& text) {
    const auto [number, unit] = parse_number(text, time_units, "a time such as 250ms, 30s, 5m or 1h");
    option.check_range(number * unit);
    store(Seconds(std::min(number * unit, max_duration_s)));
  };
  return option;
}

Option& Command::flag(const char* name, bool& value, const char* help) {
  Option& option = add(app_.add_flag(name)->take_last(), help);
  option.store_ = [&value](const std::string& text) { value = parse_truth(text); };
  return option;
}

Option& Command::secret_file(const char* name, const char* help) {
  return add(app_.add_option(fmt::format("{}-file", name))->type_name("FILE"), help).from_environment();
}

void Command::secret(const char* name, std::string& value, const char* help) {
  Option& option = secret_file(name, help);
  option.store_ = [&value](const std::string& path) { value = read_secret_file(path); };
  option.store_secret_ = [&value](const std::string& secret) { value = secret; };
}

void Command::secret(const char* name, Secret& value, const char* help) {
  Option& option = secret_file(name, help);
  option.store_ = [&value](const std::string& path) { value = Secret::from_file(path); };
  option.store_secret_ = [&value](const std::string& secret) { value = Secret(secret); };
}

void Command::service(std::vector<std::string> tables) {
  service_tables_ = std::move(tables);
  option("--config", config_path_, "FILE", "A TOML file of settings; flags and KVATLAS_* variables win over it");
}

bool Command::reads_variable(const Option& option) const {
  return !option.flag_->get_positional() && (service_tables_ || option.from_environment_);
}

std::vector<std::string> Command::variables() const {
  std::vector<std::string> names;
  for (const Option& option : options_) {
    if (!reads_variable(option)) continue;
    const std::string name = variable_name(*option.flag_);
    if (option.store_secret_) names.push_back(name.substr(0, name.rfind("_FILE")));
    names.push_back(name);
  }
  return names;
}

// An option takes its value from the first of these that has one: the flag, the environment, the file.
void Command::read_options() {
  for (Option& option : options_) {
    const CLI::Option& flag = *option.flag_;
    if (flag.count() == 0) continue;
    const bool last_wins = flag.get_multi_option_policy() == CLI::MultiOptionPolicy::TakeLast;
    option.set(last_wins ? std::vector{flag.results().back()} : flag.results(), label(flag));
  }
  for (Option& option : options_) {
    if (option.given_ || !reads_variable(option)) continue;
    const std::string variable = variable_name(*option.flag_);
    if (const std::string value = environment_or(variable); !value.empty()) {
      option.set({value}, variable);
    } else if (option.store_secret_) {
      const std::string secret = environment_or(variable.substr(0, variable.rfind("_FILE")));
      option.store_secret_(secret);
      option.given_ = !secret.empty();
    }
  }
  if (!config_path_.empty()) read_config();
  for (const Option& option : options_) {
    if (!option.required_ || option.given_) continue;
    throw std::invalid_argument(fmt::format("{} is required; see `kvatlas {} --help`", label(*option.flag_), name_));
  }
}

void Command::read_config() {
  const std::string& path = config_path_;
  const ConfigFile config = parse_config(read_config_text(path), path);
  const auto is_table = [&](const std::string& key) { return std::ranges::count(*service_tables_, key) > 0; };
  for (const auto& [key, tables] : config.tables) {
    if (!is_table(key)) throw std::invalid_argument(fmt::format("{}: {} has no use for [[{}]]", path, name_, key));
  }
  for (const auto& [key, value] : config.settings) {
    if (is_table(key) && value.texts.empty()) continue;
    const std::string origin = fmt::format("{}:{}: {}", path, value.line, key);
    const auto option = std::ranges::find(options_, key, [](const Option& each) { return config_key(*each.flag_); });
    if (option == options_.end()) {
      std::vector<std::string> known;
      for (const Option& each : options_) known.push_back(config_key(*each.flag_));
      throw std::invalid_argument(
          fmt::format("{} is not a setting{}", origin, advice(suggestion(key, known), "kvatlas " + name_)));
    }
    if (!option->given_) option->set(value.texts, origin);
  }
}

Registration::Registration(const char* name, const char* summary, void (*declare)(Command&)) {
  registry()[name] = {summary, declare};
}

int run_program(int argc, const char* const* argv, const char* version) {
  CLI::App program("kvatlas knows where every KV-cache block of an LLM fleet is, and routes requests by it.",
                   "kvatlas");
  program.set_version_flag("--version", fmt::format("kvatlas {}", version));
  program.require_subcommand(0, 1);
  program.get_formatter()->column_width(36);
  std::list<Command> commands;
  for (const auto& [name, registered] : registry()) {
    commands.emplace_back(add_subcommand(program, name, registered.summary), name, registered.declare);
  }

  const auto chosen = [&] {
    return std::ranges::find_if(commands, [](const Command& each) { return each.app_.parsed(); });
  };
  const auto prefix = [&] { return chosen() == commands.end() ? "kvatlas" : "kvatlas " + chosen()->name_; };
  try {
    program.parse(argc, argv);
    if (chosen() == commands.end()) {
      fmt::print(stderr, "{}", program.help());
      return exit_usage;
    }
    std::vector<std::string> of_any_command;
    for (const Command& each : commands) std::ranges::copy(each.variables(), std::back_inserter(of_any_command));
    warn_of_mistyped_variables(chosen()->variables(), of_any_command);
    chosen()->read_options();
    return chosen()->body_();
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return program.exit(error);
    print_error(fmt::format("{}: {}{}", prefix(), error.what(), advice(suggestion_for_extras(program), prefix())));
    return exit_usage;
  } catch (const std::exception& error) {
    print_error(fmt::format("{}: {}", prefix(), error.what()));
    return dynamic_cast<const std::invalid_argument*>(&error) != nullptr ? exit_usage : exit_failure;
  }
}

}  // namespace kvatlas::cli
