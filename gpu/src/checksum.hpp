#pragma once

#include <kvatlas/gpu/transfer.hpp>

namespace kvatlas::gpu {

/// The wrapping sum, over `layers`, of each layer's XXH3-64 seeded with its number. `content` is where the whole block
/// starts. Disk tiers store these values, so they must never change.
std::uint64_t checksum(const Layout& layout, const std::byte* content, LayerRange layers);

}  // namespace kvatlas::gpu
