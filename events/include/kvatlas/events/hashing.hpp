// Hashes blocks of tokens. The values equal NVIDIA Dynamo's, so either system can query the other by hash. Every
// function is thread-safe.
#pragma once

#include <kvatlas/events/types.hpp>

#include <optional>
#include <span>
#include <string_view>
#include <vector>

namespace kvatlas {

inline constexpr std::uint32_t max_block_size = 1U << 20;

/// Keeps LoRA adapters and cache salts apart: equal tokens under different seeds have unrelated hashes.
enum class HashSeed : std::uint64_t { plain = 1337 };

/// An empty name or salt is the same as none.
HashSeed hash_seed(std::string_view lora_name, std::string_view cache_salt);

/// Hashes one block. `extra` holds further identity, such as the hashes of its images, in any order.
LocalHash local_hash(std::span<const Token> block, HashSeed seed = HashSeed::plain,
                     std::span<const std::uint64_t> extra = {});

/// Hashes each whole block. Throws std::invalid_argument unless 1 <= block_size <= max_block_size.
std::vector<LocalHash> local_hashes(std::span<const Token> tokens, std::uint32_t block_size,
                                    HashSeed seed = HashSeed::plain);

/// The sequence hash of a block that follows `parent`, or that starts a chain.
SequenceHash sequence_hash(std::optional<SequenceHash> parent, LocalHash local);

std::vector<SequenceHash> sequence_hashes(std::span<const LocalHash> locals,
                                          std::optional<SequenceHash> parent = std::nullopt);

}  // namespace kvatlas
