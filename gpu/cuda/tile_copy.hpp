// The kernel that gathers scattered blocks into staging memory, or scatters them from it.
#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace kvatlas::gpu::cuda {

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
  /// That content of `blocks[i]` lies at `staging + i * staging_stride`.
  std::byte* staging;
  std::size_t staging_stride;
  bool gather;
  std::uint32_t block_count;
  std::uint32_t blocks[max_launch_blocks];
};

/// Loads the kernel. Left to its first launch, that could wait for all of the engine's running kernels.
cudaError_t load_tile_copy();

cudaError_t launch_tile_copy(const TileCopy& copy, unsigned max_thread_blocks, cudaStream_t stream);

}  // namespace kvatlas::gpu::cuda
