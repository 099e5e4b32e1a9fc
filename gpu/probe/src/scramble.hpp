#pragma once

#include <cstdint>

namespace kvatlas::gpu {

/// The word that Probe::scramble puts at an address. Distinct addresses get distinct words. CUDA code calls it too.
constexpr std::uint64_t scrambled(std::uint64_t address, std::uint64_t seed) {
  std::uint64_t word = address + seed * 0x9E3779B97F4A7C15;
  word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9;
  word = (word ^ (word >> 27)) * 0x94D049BB133111EB;
  return word ^ (word >> 31);
}

}  // namespace kvatlas::gpu
