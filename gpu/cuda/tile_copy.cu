#include "tile_copy.hpp"

namespace kvatlas::gpu::cuda {
namespace {

constexpr unsigned lanes = 32;
constexpr unsigned max_warps = 32;

/// Issues several loads before the first store. Blocks pass only once, so they should not displace others in the cache.
template <typename Word>
__device__ void copy_words(std::byte* to, const std::byte* from, unsigned bytes, unsigned lane) {
  constexpr unsigned depth = tile_bytes / sizeof(uint4) / lanes;
  const unsigned count = bytes / sizeof(Word);
  for (unsigned first = lane; first < count; first += depth * lanes) {
    Word words[depth];
#pragma unroll
    for (unsigned i = 0; i < depth; ++i) {
      if (first + i * lanes < count) words[i] = __ldcs(reinterpret_cast<const Word*>(from) + first + i * lanes);
    }
#pragma unroll
    for (unsigned i = 0; i < depth; ++i) {
      if (first + i * lanes < count) __stcs(reinterpret_cast<Word*>(to) + first + i * lanes, words[i]);
    }
  }
}

__global__ void __launch_bounds__(max_warps* lanes) copy_tiles(const __grid_constant__ TileCopy copy) {
  const unsigned lane = threadIdx.x % lanes, warps = blockDim.x / lanes, items = copy.tile_count * copy.block_count;
  for (unsigned item = blockIdx.x * warps + threadIdx.x / lanes; item < items; item += gridDim.x * warps) {
    const unsigned i = item / copy.tile_count;
    const Tile tile = copy.tiles[item % copy.tile_count];
    const unsigned begin = max(tile.content, copy.begin), bytes = min(tile.content + tile.length, copy.end) - begin;
    std::byte* scattered = tile.base + copy.blocks[i] * tile.stride + (begin - tile.content);
    std::byte* packed = copy.packed + copy.slots[i] * copy.packed_stride + (begin - copy.begin);
    std::byte* to = copy.gather ? packed : scattered;
    const std::byte* from = copy.gather ? scattered : packed;
    const auto bits = reinterpret_cast<std::uintptr_t>(to) | reinterpret_cast<std::uintptr_t>(from) | bytes;
    if (bits % sizeof(uint4) == 0) {
      copy_words<uint4>(to, from, bytes, lane);
    } else if (bits % sizeof(unsigned) == 0) {
      copy_words<unsigned>(to, from, bytes, lane);
    } else {
      copy_words<unsigned char>(to, from, bytes, lane);
    }
  }
}

}  // namespace

cudaError_t load_tile_copy() {
  cudaFuncAttributes attributes;
  return cudaFuncGetAttributes(&attributes, copy_tiles);
}

cudaError_t launch_tile_copy(const TileCopy& copy, Width width, cudaStream_t stream) {
  const unsigned needed = (copy.tile_count * copy.block_count + width.warps - 1) / width.warps;
  copy_tiles<<<min(needed, width.thread_blocks), width.warps * lanes, 0, stream>>>(copy);
  return cudaGetLastError();
}

}  // namespace kvatlas::gpu::cuda
