// A block's seal proves which prompt it was computed for.
//
// Sequence hashes are quick, but someone who chooses tokens can make two of them equal. Once blocks travel between
// machines, such a collision could reach any tenant's block in the fleet. So a manager that has peers keeps a seal with
// each block, and gives a request only the blocks whose seals equal its own. Every function is thread-safe.
#pragma once

#include <kvatlas/events/hashing.hpp>

#include <array>

namespace kvatlas {

/// 128 bits of SHA-256, over a block's tokens and all that comes before them.
struct Seal {
  std::array<std::uint64_t, 2> words{};

  /// False for a block without a seal. Such a block is never lent, and is matched by its hash alone.
  explicit operator bool() const { return *this != Seal{}; }
  friend bool operator==(const Seal&, const Seal&) = default;
};

/// What comes before a prompt's first block. It is empty if both texts are.
Seal seal_scope(std::string_view lora_name, std::string_view cache_salt);

/// The last three arguments are those of local_hash(). `before` is the parent's seal, or else the scope.
Seal seal_block(Seal before, std::span<const Token> block, HashSeed seed = HashSeed::plain,
                std::span<const std::uint64_t> extra = {});

}  // namespace kvatlas
