// Writes to standard error without ever waiting for its reader, so that a stuck log collector cannot freeze a service.
//
// A line is written at once if there is room for it. Otherwise it joins a backlog of up to 64 KiB, beyond which lines
// are dropped and counted. At exit the backlog gets one more second. No thread is involved, and a forked child starts
// with an empty backlog. Every function is thread-safe.
#pragma once

#include <cstdint>
#include <string_view>

namespace kvatlas::standard_error {

/// Takes a whole line, with its end.
void write(std::string_view line);
/// Writes as much of the backlog as there is room for. Each write() does so too.
void catch_up();

std::uint64_t dropped_lines();

}  // namespace kvatlas::standard_error
