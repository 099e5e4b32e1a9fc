#include "probe_kernels.hpp"
#include "scramble.hpp"

namespace kvatlas::gpu::cuda {
namespace {

// The shape in which KVBM launches its copy kernel.
constexpr unsigned threads = 256;
unsigned grid_for(std::size_t pairs) { return pairs < 1024 ? pairs : 1024; }

template <typename Word, typename Visit>
__device__ void for_each_word(const Pair* pairs, std::size_t count, Visit visit) {
  for (std::size_t p = blockIdx.x; p < count; p += gridDim.x) {
    const Pair pair = pairs[p];
    for (std::size_t i = threadIdx.x; i < pair.bytes / sizeof(Word); i += blockDim.x) {
      visit(reinterpret_cast<Word*>(pair.from)[i], reinterpret_cast<Word*>(pair.to)[i]);
    }
  }
}

__global__ void copy_pairs(const Pair* pairs, std::size_t count) {
  for_each_word<uint4>(pairs, count, [](const uint4& from, uint4& to) { to = from; });
}

__global__ void scramble(const Pair* pairs, std::size_t count, std::uint64_t seed) {
  for_each_word<std::uint64_t>(pairs, count, [seed](std::uint64_t& from, const std::uint64_t&) {
    from = scrambled(reinterpret_cast<std::uintptr_t>(&from), seed);
  });
}

__global__ void compare(const Pair* pairs, std::size_t count, unsigned long long* differences) {
  unsigned long long found = 0;
  for_each_word<std::uint64_t>(pairs, count, [&found](std::uint64_t from, std::uint64_t to) { found += from != to; });
  if (found) atomicAdd(differences, found);
}

__global__ void slow_copy(Pair pair) {
  constexpr long long delay_cycles = 100'000'000;  // about 50 ms
  for (const long long start = clock64(); clock64() - start < delay_cycles;) __nanosleep(100'000);
  for (std::size_t i = threadIdx.x; i < pair.bytes; i += blockDim.x) pair.to[i] = pair.from[i];
}

__global__ void random_bf16(std::uint64_t* words, std::size_t count) {
  for (std::size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    words[i] = (scrambled(i, 1) & 0x807F807F807F807F) | 0x3F003F003F003F00;
  }
}

}  // namespace

cudaError_t launch_pair_copy(const Pair* pairs, std::size_t count, cudaStream_t stream) {
  copy_pairs<<<grid_for(count), threads, 0, stream>>>(pairs, count);
  return cudaGetLastError();
}

cudaError_t launch_scramble(const Pair* pairs, std::size_t count, std::uint64_t seed, cudaStream_t stream) {
  scramble<<<grid_for(count), threads, 0, stream>>>(pairs, count, seed);
  return cudaGetLastError();
}

cudaError_t launch_compare(const Pair* pairs, std::size_t count, unsigned long long* differences, cudaStream_t stream) {
  compare<<<grid_for(count), threads, 0, stream>>>(pairs, count, differences);
  return cudaGetLastError();
}

cudaError_t launch_slow_copy(Pair pair, cudaStream_t stream) {
  slow_copy<<<1, threads, 0, stream>>>(pair);
  return cudaGetLastError();
}

cudaError_t launch_random_bf16(std::byte* memory, std::size_t bytes, cudaStream_t stream) {
  const std::size_t count = bytes / sizeof(std::uint64_t);
  random_bf16<<<grid_for(count), threads, 0, stream>>>(reinterpret_cast<std::uint64_t*>(memory), count);
  return cudaGetLastError();
}

}  // namespace kvatlas::gpu::cuda
