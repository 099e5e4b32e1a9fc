#pragma once

#include <string>

namespace kvatlas {

/// The reply of GET /status as text for a terminal. Throws std::runtime_error if it is not one.
std::string format_status(const std::string& json);

}  // namespace kvatlas
