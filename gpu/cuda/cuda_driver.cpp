#include <fmt/core.h>

#include <algorithm>
#include <stdexcept>

#include "staging.hpp"
#include "tile_copy.hpp"

namespace kvatlas::gpu {
namespace cuda {
namespace {

// A copy engine keeps the link busy with pieces of this size, so staging would gain nothing.
constexpr std::size_t min_direct_piece_bytes = std::size_t{512} << 10;
// Blocks with pieces of this size make loads of gigabytes. Beside a running model a kernel would read those at two
// thirds of the link's rate, and hold up their requests.
constexpr std::size_t min_staged_piece_bytes = std::size_t{64} << 10;
// These go ahead in a call of their own, and keep the link busy while the driver prepares the rest.
constexpr std::size_t leading_blocks = 2;
constexpr unsigned staging_warps = 8;
// Enough reads in flight to fill a PCIe 5 link. More would only hold up the engine's kernels.
constexpr Width reading_width{.thread_blocks = 4, .warps = 8};

bool is_whole_words(const std::byte* base, std::size_t stride, std::size_t length) {
  return (reinterpret_cast<std::uintptr_t>(base) | stride | length) % widest_word_bytes == 0;
}

class CudaBlocks final : public DeviceBlocks {
 public:
  CudaBlocks(std::span<const Run> runs, int device)
      : device_(device), runs_(runs.begin(), runs.end()), staging_(Staging::of(device)) {
    for (const Run& run : runs) {
      whole_words_ &= is_whole_words(run.base, run.stride, run.content.size());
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
      gather(chunk, numbered(part, &BlockMove::to), stream);
      const auto pieces = pieces_of({&chunk, 1}, pinned, chunk.content);
      const auto outward = numbered(part, &BlockMove::from);
      const std::size_t leading = part.data() == moves.data() ? std::min(part.size(), leading_blocks) : 0;
      CopyBatch(pieces, std::span(outward).first(leading)).submit(stream);
      CopyBatch(pieces, std::span(outward).subspan(leading)).submit(stream);
    });
  }

  EventPtr from_host(std::span<const Run> pinned, std::span<const BlockMove> moves, ContentRange range,
                     const Fence& after) const override {
    if (std::byte* const base = address_for_reading(pinned, range)) {
      return staging_->reading.run(moves, range, after, [&](cudaStream_t stream, const Run& window, auto part) {
        launch({base + window.content.begin, pinned.front().stride, window.content}, part, false, reading_width,
               stream);
      });
    }
    return staging_->inward.run(moves, range, after, [&](cudaStream_t stream, const Run& chunk, auto part) {
      if (copied_directly(pinned, runs_, chunk.content, part, stream)) return;
      CopyBatch(pieces_of(pinned, {&chunk, 1}, chunk.content), numbered(part, &BlockMove::to)).submit(stream);
      scatter(chunk, numbered(part, &BlockMove::from), stream);
    });
  }

  EventPtr to_device(const DeviceBlocks& target, std::span<const BlockMove> moves, ContentRange range,
                     const Fence& after) const override {
    return staging_->inward.run(moves, range, after, [&](cudaStream_t stream, const Run& chunk, auto part) {
      gather(chunk, numbered(part, &BlockMove::to), stream);
      static_cast<const CudaBlocks&>(target).scatter(chunk, numbered(part, &BlockMove::from), stream);
    });
  }

 private:
  using End = std::uint32_t BlockMove::*;

  /// Where a kernel can read these host blocks itself, which spares the GPU's memory two of its three passes over them.
  /// Null if that would be slow.
  std::byte* address_for_reading(std::span<const Run> pinned, ContentRange range) const {
    const Run& host = pinned.front();
    if (pinned.size() > 1 || !whole_words_ || !is_whole_words(host.base, host.stride, range.begin | range.end) ||
        host.content.size() / runs_.size() >= min_staged_piece_bytes) {
      return nullptr;
    }
    return device_address_of(host.base, device_);
  }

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

  void gather(const Run& chunk, std::span<const BlockMove> moves, cudaStream_t stream) const {
    launch(chunk, moves, true, {staging_->multiprocessors, staging_warps}, stream);
  }

  void scatter(const Run& chunk, std::span<const BlockMove> moves, cudaStream_t stream) const {
    launch(chunk, moves, false, {staging_->multiprocessors, staging_warps}, stream);
  }

  void launch(const Run& chunk, std::span<const BlockMove> moves, bool gather, Width width, cudaStream_t stream) const {
    const auto first = std::ranges::upper_bound(tiles_, chunk.content.begin, {}, &Tile::content) - 1;
    const auto last = std::ranges::lower_bound(tiles_, chunk.content.end, {}, &Tile::content);
    TileCopy copy{.tiles = reinterpret_cast<const Tile*>(device_tiles_.get()) + (first - tiles_.begin()),
                  .tile_count = static_cast<std::uint32_t>(last - first),
                  .begin = static_cast<std::uint32_t>(chunk.content.begin),
                  .end = static_cast<std::uint32_t>(chunk.content.end),
                  .packed = chunk.base,
                  .packed_stride = chunk.stride,
                  .gather = gather,
                  .block_count = static_cast<std::uint32_t>(moves.size())};
    std::ranges::transform(moves, copy.blocks, gather ? &BlockMove::from : &BlockMove::to);
    std::ranges::transform(moves, copy.slots, gather ? &BlockMove::to : &BlockMove::from);
    check(launch_tile_copy(copy, width, stream), "launch the copy kernel");
  }

  int device_;
  bool whole_words_ = true;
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
