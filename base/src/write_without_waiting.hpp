// Writing to a descriptor whose reader may have stopped reading.
#pragma once

#include <chrono>
#include <optional>
#include <string_view>

namespace kvatlas {

/// Writes the start of `lines`, waiting no longer than `patience` for room. Returns the number of bytes written, which
/// is 0 if there was no room, or nothing after an error, which errno then names.
///
/// It does not set O_NONBLOCK, because that would also affect the other processes that share the descriptor.
std::optional<std::size_t> write_without_waiting(int descriptor, std::string_view lines,
                                                 std::chrono::milliseconds patience = {});

}  // namespace kvatlas
