#include "staging.hpp"

#include <algorithm>
#include <map>

#include "alignment.hpp"
#include "tile_copy.hpp"

namespace kvatlas::gpu::cuda {
namespace {

constexpr std::size_t chunk_bytes = std::size_t{32} << 20;
constexpr std::size_t chunks_per_lane = 3;
constexpr std::size_t slot_alignment = 256;

}  // namespace

Lane::Lane(int device, std::size_t chunks) : device_(device) {
  do {
    chunks_.push_back({chunks > 0 ? allocate(chunk_bytes, device) : nullptr, make_stream(device, Priority::high)});
  } while (chunks_.size() < chunks);
}

EventPtr Lane::run(std::span<const BlockMove> moves, ContentRange range, const Fence& after, const Step& step) {
  const DeviceScope scope(device_);
  std::vector<cudaStream_t> used;
  const std::lock_guard lock(mutex_);
  try {
    for (std::size_t begin = range.begin; begin < range.end; begin += chunk_bytes) {
      const ContentRange window{begin, std::min(begin + chunk_bytes, range.end)};
      const std::size_t stride = round_up(window.size(), slot_alignment);
      const std::size_t room = chunks_.front().memory ? chunk_bytes / stride : max_launch_blocks;
      const std::size_t per_chunk = std::min<std::size_t>(room, max_launch_blocks);
      for (std::size_t first = 0; first < moves.size(); first += per_chunk) {
        const Chunk& chunk = chunks_[next_++ % chunks_.size()];
        if (used.size() < chunks_.size()) {
          used.push_back(chunk.stream.get());
          if (after.event()) after.event()->order_before(to_stream(chunk.stream.get()));
        }
        step(chunk.stream.get(), {chunk.memory.get(), stride, window},
             moves.subspan(first, std::min(per_chunk, moves.size() - first)));
      }
    }
    return record(used, device_);
  } catch (...) {
    for (cudaStream_t stream : used) cudaStreamSynchronize(stream);
    throw;
  }
}

Staging::Staging(int device) : inward(device, chunks_per_lane), outward(device, chunks_per_lane), reading(device, 0) {
  const DeviceScope scope(device);
  int count = 0;
  check(cudaDeviceGetAttribute(&count, cudaDevAttrMultiProcessorCount, device), "examine the GPU");
  multiprocessors = static_cast<unsigned>(count);
  check(load_tile_copy(), "load the copy kernel for this GPU");
}

std::shared_ptr<Staging> Staging::of(int device) {
  static std::mutex mutex;
  static std::map<int, std::weak_ptr<Staging>> by_device;
  const std::lock_guard lock(mutex);
  auto staging = by_device[device].lock();
  if (!staging) by_device[device] = staging = std::make_shared<Staging>(device);
  return staging;
}

}  // namespace kvatlas::gpu::cuda
