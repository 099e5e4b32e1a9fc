#include "checksum.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace kvatlas::gpu {

std::uint64_t checksum(const Layout& layout, const std::byte* content, LayerRange layers) {
  const auto& offsets = layout.layer_offsets();
  std::uint64_t sum = 0;
  for (std::uint32_t layer = layers.first; layer < layers.first + layers.count; ++layer) {
    sum += XXH3_64bits_withSeed(content + offsets[layer], offsets[layer + 1] - offsets[layer], layer);
  }
  return sum;
}

}  // namespace kvatlas::gpu
