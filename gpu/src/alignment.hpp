#pragma once

#include <cstddef>
#include <cstdint>

namespace kvatlas::gpu {

inline constexpr std::size_t huge_page_bytes = std::size_t{2} << 20;
inline constexpr std::size_t max_alignment = huge_page_bytes;

constexpr std::size_t round_up(std::size_t value, std::size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

inline std::byte* round_up(std::byte* address, std::size_t multiple) {
  const auto value = reinterpret_cast<std::uintptr_t>(address);
  return address + (round_up(value, multiple) - value);
}

}  // namespace kvatlas::gpu
