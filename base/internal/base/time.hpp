// The project's one clock.
//
// Only code at the edge reads it: event loops, threads and request handlers. State machines and policies take the time
// as an argument, so that a simulation can run them on a time that it makes up.
#pragma once

#include <chrono>

namespace kvatlas {

using Clock = std::chrono::steady_clock;
using Time = Clock::time_point;
using Duration = Clock::duration;

constexpr double to_seconds(Duration duration) { return std::chrono::duration<double>(duration).count(); }

/// The time since 1970, for timestamps that leave the process. It can jump, so measure nothing with it.
inline Duration unix_time() { return std::chrono::system_clock::now().time_since_epoch(); }

}  // namespace kvatlas
