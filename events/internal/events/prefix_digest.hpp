// One number for a whole prefix. The request log and `kvatlas replay` both compute it, which lets the one find a prefix
// of the other. Anyone can compute it from a guessed prompt, so encrypt it before it is written anywhere.
#pragma once

#include "events/block_hashing.hpp"

namespace kvatlas {

inline std::uint64_t prefix_digest(std::span<const LocalHash> blocks) {
  return hash_bytes({reinterpret_cast<const char*>(blocks.data()), blocks.size_bytes()});
}

}  // namespace kvatlas
