// State machines read no clock. They take a Time, which is steady_clock's in a service and made up in a simulation.
#pragma once

#include <chrono>

namespace kvatlas {

using Time = std::chrono::steady_clock::time_point;
using Duration = std::chrono::steady_clock::duration;

}  // namespace kvatlas
