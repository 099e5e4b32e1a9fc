// Reads the size of an engine's cache from its Prometheus metrics.
#pragma once

#include "events/engine/engine_description.hpp"

namespace kvatlas {

/// The tokens that one rank's device cache holds; 0 if the text does not say.
std::uint64_t read_cache_size(std::string_view metrics, const EngineDescription& engine);

}  // namespace kvatlas
