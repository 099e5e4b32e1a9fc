#include "base/log.hpp"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <array>

#include "base/environment.hpp"
#include "base/text.hpp"

namespace kvatlas::log {
namespace {

spdlog::logger& logger() {
  // Never destroyed: background threads may log while the process exits. It is ours alone, so a host's own use of
  // spdlog is left as it is.
  static auto* const instance = [] {
    auto* made = new spdlog::logger("kvatlas", std::make_shared<spdlog::sinks::stderr_sink_mt>());
    made->set_pattern("%Y-%m-%dT%H:%M:%S.%eZ %n %l: %v", spdlog::pattern_time_type::utc);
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
