// The kernel that gathers scattered blocks into packed ones, or scatters packed ones.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace kvatlas::gpu::cuda {

inline constexpr std::size_t widest_word_bytes = 16;
/// What one warp moves at a time: eight 16-byte words a lane.
inline constexpr std::uint32_t tile_bytes = 4096;
/// Block ids travel as launch arguments, which spares a table that would have to outlive the launch.
inline constexpr std::uint32_t max_launch_blocks = 256;

/// In block b, up to tile_bytes of content lie at `base + b * stride`.
struct Tile {
  std::byte* base;
  std::size_t stride;
  std::uint32_t content;
  std::uint32_t length;
};

struct TileCopy {
  /// In device memory: the tiles that reach into the content from `begin` to `end`.
  const Tile* tiles;
  std::uint32_t tile_count;
  std::uint32_t begin;
  std::uint32_t end;
  /// That content of `blocks[i]` lies in one piece at `packed + slots[i] * packed_stride`.
  std::byte* packed;
  std::size_t packed_stride;
  bool gather;
  std::uint32_t block_count;
  std::uint32_t blocks[max_launch_blocks];
  std::uint32_t slots[max_launch_blocks];
};

/// How much of the GPU a launch may take.
struct Width {
  unsigned thread_blocks;
  unsigned warps;
};

/// Loads the kernel. Left to its first launch, that could wait for all of the engine's running kernels.
cudaError_t load_tile_copy();

cudaError_t launch_tile_copy(const TileCopy& copy, Width width, cudaStream_t stream);

}  // namespace kvatlas::gpu::cuda
