// The vocabulary that every module shares.
#pragma once

#include <cstddef>
#include <cstdint>

namespace kvatlas {

using Token = std::uint32_t;

/// The hash of one block's own tokens. A block's identity is its place in a chain of these.
enum class LocalHash : std::uint64_t {};

/// The hash of a block together with every block before it.
enum class SequenceHash : std::uint64_t {};

/// The id by which one cache refers to a block in its events, such as vLLM's block hash. Names from different caches
/// cannot be compared.
enum class BlockName : std::uint64_t {};

/// The block manager names its blocks by sequence hash.
constexpr BlockName name_of(SequenceHash hash) { return static_cast<BlockName>(hash); }

enum class Tier : std::uint8_t { device, host, disk };
inline constexpr std::size_t tier_count = 3;

/// A block as a Stored event announces it.
struct StoredBlock {
  BlockName name;
  LocalHash local;

  friend bool operator==(const StoredBlock&, const StoredBlock&) = default;
};

}  // namespace kvatlas
