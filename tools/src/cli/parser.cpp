// Hands the registered commands to CLI11, and fills what the flags leave out from the environment and the TOML file.
#include <fmt/core.h>

#include <CLI/CLI.hpp>
#include <cstdio>
#include <map>

#include "base/environment.hpp"
#include "service/config_file.hpp"
#include "tools/cli/command.hpp"

namespace kvatlas::cli {
namespace {

constexpr int exit_failure = 1;
constexpr int exit_usage = 2;

struct Registered {
  const char* summary;
  void (*declare)(Command&);
};

std::map<std::string, Registered>& registry() {
  static std::map<std::string, Registered> commands;
  return commands;
}

std::string config_key(const std::string& flag) {
  std::string key = flag.substr(2);
  std::ranges::replace(key, '-', '_');
  return key;
}

std::string variable_name(const std::string& flag) {
  std::string name = "KVATLAS_";
  for (const char c : config_key(flag)) name += static_cast<char>(std::toupper(c));
  return name;
}

}  // namespace

/// One registered command within CLI11.
class Parser {
 public:
  Parser(CLI::App& program, std::string name, const Registered& registered) : name_(std::move(name)) {
    registered.declare(command_);
    CLI::App* parent = &program;
    const std::size_t space = name_.find(' ');
    if (space != std::string::npos) {
      const std::string family = name_.substr(0, space);
      const auto found = program.get_subcommands([&](CLI::App* app) { return app->get_name() == family; });
      parent = found.empty() ? program.add_subcommand(family, registered.summary)->require_subcommand(1) : found[0];
    }
    app_ = parent->add_subcommand(name_.substr(space + 1), registered.summary)->footer(command_.footer_);
    for (auto& [option, heading] : command_.entries_) flags_.emplace_back(&option, add(option)->group(heading));
  }

  bool chosen() const { return app_->parsed(); }
  const std::string& name() const { return name_; }

  int run() {
    for (auto& [option, flag] : flags_) {
      if (flag->count() == 0) continue;
      const bool repeats = option->kind_ == Option::Kind::flag;
      option->set(repeats ? std::vector{flag->results().back()} : flag->results(), label(*option));
    }
    read_environment();
    if (!command_.config_path_.empty()) read_config();
    for (auto& [option, flag] : flags_) {
      if (option->required_ && !option->given_) {
        throw std::invalid_argument(fmt::format("{} is required; see `kvatlas {} --help`", label(*option), name_));
      }
    }
    return command_.body_();
  }

 private:
  static bool positional(const Option& option) { return !option.name_.starts_with("--"); }
  static std::string label(const Option& option) { return positional(option) ? option.value_name_ : option.name_; }

  CLI::Option* add(const Option& option) {
    std::string help = option.help_;
    if (option.required_) {
      help += " (required)";
    } else if (!option.default_.empty()) {
      help += fmt::format(" (default: {})", option.default_);
    }
    if (option.kind_ == Option::Kind::flag) return app_->add_flag(option.name_)->description(help)->take_last();
    CLI::Option* flag = app_->add_option(option.name_)->description(help)->type_name(option.value_name_);
    if (option.kind_ == Option::Kind::single) return flag;
    return positional(option) ? flag->expected(1, -1)->allow_extra_args()->take_all() : flag->take_all();
  }

  void read_environment() {
    for (auto& [option, flag] : flags_) {
      if (option->given_ || positional(*option) || !(command_.service_tables_ || option->from_environment_)) continue;
      const std::string variable = variable_name(option->name_);
      const std::string value = environment_or(variable);
      if (!value.empty()) option->set({value}, variable);
    }
    for (auto& [secret, file] : command_.secrets_) {
      if (!file->given_) *secret = environment_or(variable_name(file->name_.substr(0, file->name_.rfind('-'))));
      if (!secret->empty()) settled_.push_back(file);
    }
  }

  void read_config() {
    const std::string& path = command_.config_path_;
    const ConfigFile config = parse_config(read_config_text(path), path);
    const auto is_table = [&](const std::string& key) {
      return std::ranges::count(*command_.service_tables_, key) > 0;
    };
    for (const auto& [key, tables] : config.tables) {
      if (!is_table(key)) throw std::invalid_argument(fmt::format("{}: {} has no use for [[{}]]", path, name_, key));
    }
    for (const auto& [key, value] : config.settings) {
      if (is_table(key) && value.texts.empty()) continue;
      const std::string origin = fmt::format("{}:{}: {}", path, value.line, key);
      Option* option = find_setting(key);
      if (option == nullptr) {
        throw std::invalid_argument(fmt::format("{} is not a setting; see `kvatlas {} --help`", origin, name_));
      }
      if (!option->given_ && std::ranges::count(settled_, option) == 0) option->set(value.texts, origin);
    }
  }

  Option* find_setting(const std::string& key) {
    for (auto& [option, flag] : flags_) {
      if (!positional(*option) && config_key(option->name_) == key) return option;
    }
    return nullptr;
  }

  std::string name_;
  Command command_;
  CLI::App* app_ = nullptr;
  std::vector<std::pair<Option*, CLI::Option*>> flags_;
  /// The files of secrets that the environment has already given.
  std::vector<const Option*> settled_;
};

Registration::Registration(const char* name, const char* summary, void (*declare)(Command&)) {
  registry()[name] = {summary, declare};
}

int run_program(int argc, const char* const* argv, const char* version) {
  CLI::App program("kvatlas knows where every KV-cache block of an LLM fleet is, and routes requests by it.",
                   "kvatlas");
  program.set_version_flag("--version", fmt::format("kvatlas {}", version));
  program.require_subcommand(0, 1);
  program.get_formatter()->column_width(36);
  std::list<Parser> parsers;
  for (const auto& [name, registered] : registry()) parsers.emplace_back(program, name, registered);

  std::string prefix = "kvatlas";
  const auto find_chosen = [&] {
    const auto chosen = std::ranges::find_if(parsers, &Parser::chosen);
    if (chosen != parsers.end()) prefix += " " + chosen->name();
    return chosen;
  };
  try {
    program.parse(argc, argv);
    const auto chosen = find_chosen();
    if (chosen != parsers.end()) return chosen->run();
    fmt::print(stderr, "{}", program.help());
    return exit_usage;
  } catch (const CLI::ParseError& error) {
    if (error.get_exit_code() == 0) return program.exit(error);
    find_chosen();
    fmt::print(stderr, "{0}: {1}; see `{0} --help`\n", prefix, error.what());
    return exit_usage;
  } catch (const std::exception& error) {
    fmt::print(stderr, "{}: {}\n", prefix, error.what());
    return dynamic_cast<const std::invalid_argument*>(&error) != nullptr ? exit_usage : exit_failure;
  }
}

}  // namespace kvatlas::cli
