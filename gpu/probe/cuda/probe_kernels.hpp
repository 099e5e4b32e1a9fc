#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>
#include <cstdint>

namespace kvatlas::gpu::cuda {

/// One piece of one block. Both ends and the size are multiples of 16 bytes.
struct Pair {
  std::byte* from;
  std::byte* to;
  std::size_t bytes;
};

// Each takes a table that the GPU can read, and gives a pair to a thread block at a time.
cudaError_t launch_pair_copy(const Pair* pairs, std::size_t count, cudaStream_t stream);
cudaError_t launch_scramble(const Pair* pairs, std::size_t count, std::uint64_t seed, cudaStream_t stream);
cudaError_t launch_compare(const Pair* pairs, std::size_t count, unsigned long long* differences, cudaStream_t stream);

cudaError_t launch_slow_copy(Pair pair, cudaStream_t stream);
/// Fills memory with random bf16 numbers of magnitude 0.5 to 1.
cudaError_t launch_random_bf16(std::byte* memory, std::size_t bytes, cudaStream_t stream);

}  // namespace kvatlas::gpu::cuda
