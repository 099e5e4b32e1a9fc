// Hashing into the caller's memory, for hot paths.
#pragma once

#include <kvatlas/events/hashing.hpp>

namespace kvatlas {

/// Fills `out` with the hashes of the first out.size() blocks of `tokens`, which must hold that many.
void hash_blocks(const Token* tokens, std::uint32_t block_size, HashSeed seed, std::span<LocalHash> out);

/// Throws std::invalid_argument unless 1 <= block_size <= max_block_size.
void check_block_size(std::uint64_t block_size);

/// XXH3-64 of any bytes.
std::uint64_t hash_bytes(std::string_view bytes, std::uint64_t seed = 0);

}  // namespace kvatlas
