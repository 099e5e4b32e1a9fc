// Cheap mixing of 64-bit words, for tables and for the digest.
#pragma once

#include <kvatlas/events/types.hpp>

namespace kvatlas {

/// The two halves of the 128-bit product, joined by exclusive or.
constexpr std::uint64_t fold_multiply(std::uint64_t a, std::uint64_t b) {
  // With a variable for the whole product, GCC 12 sends it through memory.
  return a * b ^ static_cast<std::uint64_t>(static_cast<__uint128_t>(a) * b >> 64);
}

constexpr std::uint64_t mix(std::uint64_t value) {
  return fold_multiply(value ^ 0x2d358dccaa6c78a5U, 0x9e3779b97f4a7c15U);
}

/// What one block in one tier adds to its source's digest, which is the sum of these modulo 2^64. The formula is part
/// of the wire format.
constexpr std::uint64_t block_digest(BlockName name, LocalHash local, std::uint32_t depth, Tier tier) {
  const std::uint64_t place = (std::uint64_t{depth} * 4 + static_cast<std::uint64_t>(tier) + 1) * 0x9e3779b97f4a7c15U;
  return fold_multiply(static_cast<std::uint64_t>(name) ^ 0x8bb84b93962eacc9U,
                       static_cast<std::uint64_t>(local) + place);
}

}  // namespace kvatlas
