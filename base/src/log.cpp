#include "base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/pattern_formatter.h>
#include <spdlog/sinks/sink.h>

#include <array>

#include "base/environment.hpp"
#include "base/standard_error.hpp"
#include "base/text.hpp"

namespace kvatlas::log {
namespace {

/// It has no lock of its own, which a fork could leave locked in the child.
class Sink final : public spdlog::sinks::sink {
  void log(const spdlog::details::log_msg& message) override {
    spdlog::memory_buf_t line;
    spdlog::pattern_formatter("%Y-%m-%dT%H:%M:%S.%eZ %n %l: %v", spdlog::pattern_time_type::utc).format(message, line);
    standard_error::write({line.data(), line.size()});
  }
  void flush() override {}
  void set_pattern(const std::string& /*pattern*/) override {}
  void set_formatter(std::unique_ptr<spdlog::formatter> /*formatter*/) override {}
};

spdlog::logger& logger() {
  // Never destroyed: background threads may log while the process exits. It is ours alone, so a host's own use of
  // spdlog is left as it is.
  static auto* const instance = [] {
    auto* made = new spdlog::logger("kvatlas", std::make_shared<Sink>());
    const std::string name = environment_or("KVATLAS_LOG", "info");
    const auto level = spdlog::level::from_str(name);
    if (level != spdlog::level::off || name == "off") {
      made->set_level(level);
    } else {
      made->log(spdlog::level::warn, "KVATLAS_LOG is not debug, info, warn, error or off; using info");
    }
    return made;
  }();
  return *instance;
}

}  // namespace

void write(Level level, fmt::string_view format, fmt::format_args args) {
  constexpr std::array levels{spdlog::level::debug, spdlog::level::info, spdlog::level::warn, spdlog::level::err};
  const auto severity = levels.at(static_cast<std::size_t>(level));
  if (!logger().should_log(severity)) return;
  logger().log(severity, spdlog::string_view_t(printable(fmt::vformat(format, args))));
}

}  // namespace kvatlas::log
