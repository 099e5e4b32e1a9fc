// One rank's blocks, as the two ends of the peer protocol see them.
#pragma once

#include <kvatlas/gpu/storage.hpp>

#include "blockmgr/peer_port.hpp"

namespace kvatlas::blockmgr::peer {

struct Blocks {
  /// Stands for the model, the weights, the layout and the rank.
  std::uint64_t identity = 0;
  gpu::Layout layout;
  /// Null if there is no host tier.
  std::shared_ptr<gpu::Storage> host;
  /// Copies blocks of one other tier into the first blocks of packed memory, and says how many came before one failed.
  std::function<std::size_t(std::span<const LentBlock>, const std::shared_ptr<gpu::Storage>&)> stage;

  /// How many blocks fit in so many bytes, but at least one.
  std::size_t count_in(std::size_t bytes) const { return std::max<std::size_t>(bytes / layout.block_bytes(), 1); }
};

/// The bytes of a block in packed memory.
inline std::span<std::byte> bytes_of(const gpu::Storage& memory, std::size_t block) {
  return {memory.region(static_cast<std::uint32_t>(block), 0).data(), memory.layout().block_bytes()};
}

}  // namespace kvatlas::blockmgr::peer
