#include <kvatlas/blockmgr/worker.hpp>

#include "base/environment.hpp"

#include <fmt/core.h>

#include <charconv>
#include <cmath>

namespace kvatlas {
namespace {

template <typename Number>
Number number_from_environment(const std::string& variable, const char* expected) {
  const std::string text = environment_or(variable, "0");
  Number value{};
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || !std::isfinite(value) || std::signbit(value)) {
    throw std::invalid_argument(fmt::format("{} is '{}', but must be {}", variable, text, expected));
  }
  return value;
}

TierSize size_from_environment(const std::string& prefix) {
  return {number_from_environment<std::uint32_t>(prefix + "_BLOCKS", "a whole number of blocks"),
          number_from_environment<double>(prefix + "_GB", "a number of gigabytes, such as 64 or 0.5")};
}

bool flag_from_environment(const std::string& variable, bool fallback) {
  const std::string text = environment_or(variable);
  if (text.empty()) return fallback;
  if (text == "1" || text == "true") return true;
  if (text == "0" || text == "false") return false;
  throw std::invalid_argument(fmt::format("{} is '{}', but must be true or false", variable, text));
}

}  // namespace

TierOptions TierOptions::from_environment() {
  return {.host = size_from_environment("KVATLAS_HOST_CACHE"),
          .disk = size_from_environment("KVATLAS_DISK_CACHE"),
          .disk_dir = environment_or("KVATLAS_DISK_DIR"),
          .direct_io = flag_from_environment("KVATLAS_DIRECT_IO", true),
          .model = environment_or("KVATLAS_MODEL"),
          .revision = environment_or("KVATLAS_REVISION"),
          .peers = {.listen = environment_or("KVATLAS_PEER_LISTEN"),
                    .key = secret_from_environment("KVATLAS_FLEET_KEY"),
                    .tls = flag_from_environment("KVATLAS_PEER_TLS", false),
                    .nixl_library = environment_or("KVATLAS_NIXL_LIBRARY")}};
}

}  // namespace kvatlas
