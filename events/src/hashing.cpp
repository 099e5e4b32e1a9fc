#include "events/block_hashing.hpp"

#define XXH_INLINE_ALL
#include <fmt/core.h>
#include <xxhash.h>

#include <algorithm>
#include <array>
#include <bit>
#include <stdexcept>

namespace kvatlas {
namespace {

static_assert(std::endian::native == std::endian::little, "hashes and wire formats are defined on little-endian words");

constexpr auto chain_seed = static_cast<std::uint64_t>(HashSeed::plain);

// With the length known at compile time, XXH3 has no branch left and neighbouring blocks overlap in the pipeline.
template <std::size_t BlockSize>
[[gnu::flatten]] void hash_short_blocks(const Token* tokens, std::uint64_t seed, std::span<LocalHash> out) {
  for (LocalHash& hash : out) {
    hash = LocalHash{XXH3_64bits_withSeed(tokens, BlockSize * sizeof(Token), seed)};
    tokens += BlockSize;
  }
}

// Above 240 bytes XXH3 first derives a secret from the seed. One derivation serves all the blocks.
void hash_long_blocks(const Token* tokens, std::size_t block_size, std::uint64_t seed, std::span<LocalHash> out) {
  alignas(64) std::array<unsigned char, XXH3_SECRET_DEFAULT_SIZE> secret;
  XXH3_generateSecret_fromSeed(secret.data(), seed);
  for (LocalHash& hash : out) {
    hash = LocalHash{XXH3_64bits_withSecret(tokens, block_size * sizeof(Token), secret.data(), secret.size())};
    tokens += block_size;
  }
}

}  // namespace

std::uint64_t hash_bytes(std::string_view bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(bytes.data(), bytes.size(), seed);
}

void check_block_size(std::uint64_t block_size) {
  if (block_size == 0 || block_size > max_block_size) {
    throw std::invalid_argument(fmt::format("block size {} is not between 1 and {}", block_size, max_block_size));
  }
}

HashSeed hash_seed(std::string_view lora_name, std::string_view cache_salt) {
  std::uint64_t seed = chain_seed;
  if (!lora_name.empty()) seed += hash_bytes(lora_name, 0);
  if (!cache_salt.empty()) seed += hash_bytes(cache_salt, 1);
  return HashSeed{seed};
}

LocalHash local_hash(std::span<const Token> block, HashSeed seed, std::span<const std::uint64_t> extra) {
  const auto seed_value = static_cast<std::uint64_t>(seed);
  const std::string_view tokens(reinterpret_cast<const char*>(block.data()), block.size_bytes());
  if (extra.empty()) return LocalHash{hash_bytes(tokens, seed_value)};
  std::vector<std::uint64_t> sorted(extra.begin(), extra.end());
  std::sort(sorted.begin(), sorted.end());
  std::string bytes(tokens);
  bytes.append(reinterpret_cast<const char*>(sorted.data()), extra.size_bytes());
  return LocalHash{hash_bytes(bytes, seed_value)};
}

void hash_blocks(const Token* tokens, std::uint32_t block_size, HashSeed seed, std::span<LocalHash> out) {
  const auto seed_value = static_cast<std::uint64_t>(seed);
  if (block_size == 16) return hash_short_blocks<16>(tokens, seed_value, out);
  if (block_size == 32) return hash_short_blocks<32>(tokens, seed_value, out);
  if (block_size * sizeof(Token) > XXH3_MIDSIZE_MAX) return hash_long_blocks(tokens, block_size, seed_value, out);
  for (LocalHash& hash : out) {
    hash = local_hash({tokens, block_size}, seed);
    tokens += block_size;
  }
}

std::vector<LocalHash> local_hashes(std::span<const Token> tokens, std::uint32_t block_size, HashSeed seed) {
  check_block_size(block_size);
  std::vector<LocalHash> hashes(tokens.size() / block_size);
  hash_blocks(tokens.data(), block_size, seed, hashes);
  return hashes;
}

[[gnu::flatten]] SequenceHash sequence_hash(std::optional<SequenceHash> parent, LocalHash local) {
  if (!parent) return static_cast<SequenceHash>(local);
  const std::array pair{static_cast<std::uint64_t>(*parent), static_cast<std::uint64_t>(local)};
  return SequenceHash{XXH3_64bits_withSeed(pair.data(), sizeof pair, chain_seed)};
}

std::vector<SequenceHash> sequence_hashes(std::span<const LocalHash> locals, std::optional<SequenceHash> parent) {
  std::vector<SequenceHash> hashes;
  hashes.reserve(locals.size());
  for (const LocalHash local : locals) parent = hashes.emplace_back(sequence_hash(parent, local));
  return hashes;
}

}  // namespace kvatlas
