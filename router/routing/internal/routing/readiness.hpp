#pragma once

#include <cstdint>

namespace kvatlas {

/// What Kubernetes says of a source's pod. Other sources are always ready.
enum class Readiness : std::uint8_t { ready, unready, terminating };

}  // namespace kvatlas
