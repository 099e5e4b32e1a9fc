// Asks for memory ahead of its use. Any address will do, also one that has been freed.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvatlas {

inline void prefetch_line(const void* address) {
  __builtin_prefetch(address);
  asm volatile("" : : "r"(address));  // GCC 12 drops calls of a function that does nothing but prefetch
}

inline void prefetch_bytes(const void* address, std::size_t bytes) {
  const auto begin = reinterpret_cast<std::uintptr_t>(address);
  for (std::uintptr_t line = begin / 64 * 64; line < begin + bytes; line += 64) {
    prefetch_line(reinterpret_cast<const void*>(line));
  }
}

}  // namespace kvatlas
