// How a subcommand of `kvatlas` declares itself. Each one is a file in tools/commands/:
//
//   const cli::Registration registration("greet", "Say hello", [](cli::Command& command) {
//     auto& options = command.state<GreetOptions>();
//     command.option("--times", options.times, "N", "How often").range(1, 10);
//     command.run([&options] { return greet(options); });
//   });
//
// A variable's value at the time of its declaration is the default, and the help shows it unless it is empty or zero.
// An exception that leaves run() is printed; std::invalid_argument gives exit status 2 and any other gives 1.
//
// CLI11 parses the command line and prints the help. These classes keep its slow header out of the commands' sources,
// and add what it lacks: errors that say whether a bad value came from a flag, a variable or a line of the file.
#pragma once

#include <chrono>
#include <concepts>
#include <cstdint>
#include <functional>
#include <limits>
#include <list>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/secret.hpp"

namespace CLI {
class App;
class Option;
}  // namespace CLI

namespace kvatlas::cli {

class Option {
 public:
  Option& required() { return with(required_); }
  /// Both ends are allowed. For a duration they are in seconds.
  Option& range(double least, double most = std::numeric_limits<double>::infinity());
  Option& choices(std::vector<std::string> words);
  /// Lets one value of a list hold several, separated by commas.
  Option& comma_separated() { return with(comma_separated_); }
  /// Also reads the option from its KVATLAS_* variable, even if the command is not a service.
  Option& from_environment() { return with(from_environment_); }

  /// Whether the user set it, in any way. Valid once run() is called.
  bool given() const { return given_; }

 private:
  friend class Command;

  Option& with(bool& trait) {
    trait = true;
    return *this;
  }
  /// Throws std::invalid_argument, naming `origin`.
  void set(const std::vector<std::string>& values, const std::string& origin);
  void check_range(double value) const;

  CLI::Option* flag_ = nullptr;
  /// Set if this option names the file of a secret. It takes the secret itself.
  std::function<void(const std::string&)> store_secret_;
  std::string default_;
  std::function<void(const std::string&)> store_;
  std::vector<std::string> choices_;
  double least_ = -std::numeric_limits<double>::infinity();
  double most_ = std::numeric_limits<double>::infinity();
  bool required_ = false;
  bool comma_separated_ = false;
  bool from_environment_ = false;
  bool given_ = false;
};

class Command {
 public:
  Command(CLI::App& app, std::string name, void (*declare)(Command&));

  /// A new object that lives as long as the command.
  template <typename T>
  T& state() {
    auto made = std::make_shared<T>();
    state_.push_back(made);
    return *made;
  }

  /// `name` is "--like-this", or a plain word for a positional argument. `value_name` is such as "FILE".
  Option& option(const char* name, std::string& value, const char* value_name, const char* help);
  /// May be given many times. Given values replace the default ones.
  Option& option(const char* name, std::vector<std::string>& values, const char* value_name, const char* help);
  Option& option(const char* name, double& value, const char* value_name, const char* help);
  /// Takes a whole number, or a size such as 64MiB or 1.5GB.
  template <std::unsigned_integral T>
  Option& option(const char* name, T& value, const char* value_name, const char* help) {
    return whole_number(name, value, std::numeric_limits<T>::max(), value_name, help,
                        [&value](std::uint64_t number) { value = static_cast<T>(number); });
  }
  /// Takes seconds, or a number that ends in ms, s, m or h.
  template <typename Rep, typename Period>
  Option& option(const char* name, std::chrono::duration<Rep, Period>& value, const char* value_name,
                 const char* help) {
    return duration(name, value, value_name, help, [&value](Seconds seconds) {
      value = std::chrono::round<std::chrono::duration<Rep, Period>>(seconds);
    });
  }
  Option& flag(const char* name, bool& value, const char* help);

  /// A value that never appears on a command line. For "--api-key" it is the text of the file that --api-key-file or
  /// KVATLAS_API_KEY_FILE names, or else the value of KVATLAS_API_KEY.
  void secret(const char* name, std::string& value, const char* help);
  /// The same, for one whose file can be read again later.
  void secret(const char* name, Secret& value, const char* help);

  /// Adds --config, and lets each option be set by a flag, else as KVATLAS_LIKE_THIS, else as `like_this` in the TOML
  /// file. `tables` names the arrays of tables that the file may also hold, which the command reads itself.
  void service(std::vector<std::string> tables = {});
  /// Empty if there is none. Valid once run() is called.
  const std::string& config_path() const { return config_path_; }

  /// Lists the options that follow under this heading in the help.
  void heading(const std::string& text);
  /// Ends the help, typically with examples.
  void footer(const std::string& text);

  /// `body` is called once the options are set, and returns the exit status.
  void run(std::function<int()> body) { body_ = std::move(body); }

 private:
  friend int run_program(int argc, const char* const* argv, const char* version);
  using Seconds = std::chrono::duration<double>;

  Option& add(CLI::Option* flag, const char* help, std::string default_text = {});
  Option& whole_number(const char* name, std::uint64_t initial, std::uint64_t most, const char* value_name,
                       const char* help, std::function<void(std::uint64_t)> store);
  Option& duration(const char* name, Seconds initial, const char* value_name, const char* help,
                   std::function<void(Seconds)> store);
  Option& secret_file(const char* name, const char* help);
  bool reads_variable(const Option& option) const;
  /// The environment variables that the command reads.
  std::vector<std::string> variables() const;
  void read_options();
  void read_config();

  CLI::App& app_;
  const std::string name_;
  std::vector<std::shared_ptr<void>> state_;
  std::list<Option> options_;
  std::optional<std::vector<std::string>> service_tables_;
  std::string config_path_;
  std::function<int()> body_;
};

/// Adds a subcommand to the program. A name of two words, such as "bench transfer", nests it under the first.
struct Registration {
  Registration(const char* name, const char* summary, void (*declare)(Command&));
};

/// Parses the command line, runs the chosen subcommand and returns the exit status.
int run_program(int argc, const char* const* argv, const char* version);

}  // namespace kvatlas::cli
