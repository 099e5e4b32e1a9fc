#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "gpu/cuda/staging.hpp"
#include "gpu/cuda/tile_copy.hpp"

namespace kvatlas::gpu {
namespace cuda {
namespace {

// A copy engine keeps the link busy with pieces of this size, so staging would gain nothing.
constexpr std::size_t min_direct_piece_bytes = std::size_t{512} << 10;

class CudaBlocks final : public DeviceBlocks {
 public:
  CudaBlocks(std::span<const Run> runs, int device) : runs_(runs.begin(), runs.end()), staging_(Staging::of(device)) {
    for (const Run& run : runs) {
      for (std::size_t at = 0; at < run.content.size(); at += tile_bytes) {
        tiles_.push_back({run.base + at, run.stride, static_cast<std::uint32_t>(run.content.begin + at),
                          static_cast<std::uint32_t>(std::min<std::size_t>(tile_bytes, run.content.size() - at))});
      }
    }
    const DeviceScope scope(device);
    const std::size_t bytes = std::span(tiles_).size_bytes();
    const StreamPtr stream = make_stream(device, Priority::high);
    device_tiles_ = allocate(bytes, device);
    check(cudaMemcpyAsync(device_tiles_.get(), tiles_.data(), bytes, cudaMemcpyDefault, stream.get()),
          "copy the layout");
    check(cudaStreamSynchronize(stream.get()), "copy the layout");
  }

  EventPtr to_host(std::span<const Run> pinned, std::span<const BlockMove> moves, ContentRange range,
                   const Fence& after) const override {
    return staging_->outward.run(moves, range, after, [&](cudaStream_t stream, const Run& chunk, auto part) {
      if (copied_directly(runs_, pinned, chunk.content, part, stream)) return;
      launch(chunk, part, &BlockMove::from, stream);
      CopyBatch(pieces_of({&chunk, 1}, pinned, chunk.content), numbered(part, &BlockMove::from)).submit(stream);
    });
  }

  EventPtr from_host(std::span<const Run> pinned, std::span<const BlockMove> moves, ContentRange range,
                     const Fence& after) const override {
    return staging_->inward.run(moves, range, after, [&](cudaStream_t stream, const Run& chunk, auto part) {
      if (copied_directly(pinned, runs_, chunk.content, part, stream)) return;
      CopyBatch(pieces_of(pinned, {&chunk, 1}, chunk.content), numbered(part, &BlockMove::to)).submit(stream);
      launch(chunk, part, &BlockMove::to, stream);
    });
  }

  EventPtr to_device(const DeviceBlocks& target, std::span<const BlockMove> moves, ContentRange range,
                     const Fence& after) const override {
    return staging_->inward.run(moves, range, after, [&](cudaStream_t stream, const Run& chunk, auto part) {
      launch(chunk, part, &BlockMove::from, stream);
      static_cast<const CudaBlocks&>(target).launch(chunk, part, &BlockMove::to, stream);
    });
  }

 private:
  using End = std::uint32_t BlockMove::*;

  static bool copied_directly(std::span<const Run> from, std::span<const Run> to, ContentRange range,
                              std::span<const BlockMove> moves, cudaStream_t stream) {
    if (range.size() < min_direct_piece_bytes) return false;
    const auto pieces = pieces_of(from, to, range);
    if (range.size() / pieces.size() < min_direct_piece_bytes) return false;
    CopyBatch(pieces, moves).submit(stream);
    return true;
  }

  /// The same moves, with one end replaced by the slots of a chunk.
  static std::vector<BlockMove> numbered(std::span<const BlockMove> moves, End end) {
    std::vector<BlockMove> result(moves.begin(), moves.end());
    for (std::uint32_t i = 0; i < result.size(); ++i) result[i].*end = i;
    return result;
  }

  /// Gathers our blocks if they are the moves' sources, and scatters them if they are the targets.
  void launch(const Run& chunk, std::span<const BlockMove> moves, End ours, cudaStream_t stream) const {
    const auto first = std::ranges::upper_bound(tiles_, chunk.content.begin, {}, &Tile::content) - 1;
    const auto last = std::ranges::lower_bound(tiles_, chunk.content.end, {}, &Tile::content);
    TileCopy copy{.tiles = reinterpret_cast<const Tile*>(device_tiles_.get()) + (first - tiles_.begin()),
                  .tile_count = static_cast<std::uint32_t>(last - first),
                  .begin = static_cast<std::uint32_t>(chunk.content.begin),
                  .end = static_cast<std::uint32_t>(chunk.content.end),
                  .staging = chunk.base,
                  .staging_stride = chunk.stride,
                  .gather = ours == &BlockMove::from,
                  .block_count = static_cast<std::uint32_t>(moves.size())};
    std::ranges::transform(moves, copy.blocks, ours);
    check(launch_tile_copy(copy, staging_->max_thread_blocks, stream), "launch the copy kernel");
  }

  std::vector<Run> runs_;
  std::shared_ptr<Staging> staging_;
  std::vector<Tile> tiles_;
  std::shared_ptr<std::byte> device_tiles_;
};

class CudaDriver final : public Driver {
 public:
  std::shared_ptr<std::byte> allocate(std::size_t bytes, int device) override {
    const DeviceScope scope(device);
    auto memory = cuda::allocate(bytes, device);
    const StreamPtr stream = make_stream(device, Priority::high);
    check(cudaMemsetAsync(memory.get(), 0, bytes, stream.get()), "clear device memory");
    check(cudaStreamSynchronize(stream.get()), "clear device memory");
    return memory;
  }

  std::shared_ptr<std::byte> pin(std::shared_ptr<std::byte> memory, std::size_t bytes, int device) override {
    const DeviceScope scope(device);
    check(cudaHostRegister(memory.get(), bytes, cudaHostRegisterPortable),
          fmt::format("pin {} bytes of host memory", bytes).c_str());
    return {memory.get(), [memory, device](std::byte* done) {
              const DeviceScope scope(device, std::nothrow);
              cudaHostUnregister(done);
            }};
  }

  Place place_of(const void* address) override { return cuda::place_of(address); }

  EventPtr record(Stream stream, int device) override {
    auto* const handle = reinterpret_cast<cudaStream_t>(stream);
    return cuda::record({&handle, 1}, device);
  }

  std::unique_ptr<DeviceBlocks> describe(std::span<const Run> runs, int device) override {
    return std::make_unique<CudaBlocks>(runs, device);
  }
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Driver> open_cuda_driver() {
  int version = 0, devices = 0;
  if (cudaDriverGetVersion(&version) != cudaSuccess || version == 0) {
    throw std::runtime_error("no NVIDIA driver is installed");
  }
  if (version / 1000 < CUDART_VERSION / 1000) {
    throw std::runtime_error(
        fmt::format("the NVIDIA driver supports CUDA {0}, but kvatlas was built with CUDA {1}; update the driver or "
                    "build with CUDA {0}",
                    version / 1000, CUDART_VERSION / 1000));
  }
  cuda::check(cudaGetDeviceCount(&devices), "find a GPU");
  return std::make_unique<cuda::CudaDriver>();
}

}  // namespace kvatlas::gpu
