// Staging memory on a GPU.
//
// Copy engines are slow with small pieces, and a kernel that writes host memory itself stalls the engine's kernels.
// So a kernel packs blocks into a chunk of device memory, and a copy engine moves each as one piece. Every chunk has a
// stream of its own: its uses follow each other without further ordering, and one chunk is packed while another
// crosses the link.
#pragma once

#include <mutex>

#include "gpu/cuda/runtime.hpp"

namespace kvatlas::gpu::cuda {

/// The chunks for one direction. Thread-safe.
class Lane {
 public:
  /// Gives `stream` the work for these moves. The content that it should move of moves[i] belongs at `chunk.at(i)`.
  using Step = std::function<void(cudaStream_t stream, const Run& chunk, std::span<const BlockMove> moves)>;

  /// Without chunks, the steps all go to one stream and get no memory.
  Lane(int device, std::size_t chunks);

  /// Splits a copy into steps that each fit a chunk. `after` and the result are as in DeviceBlocks.
  EventPtr run(std::span<const BlockMove> moves, ContentRange range, const Fence& after, const Step& step);

 private:
  struct Chunk {
    std::shared_ptr<std::byte> memory;
    StreamPtr stream;
  };

  int device_;
  std::mutex mutex_;
  std::vector<Chunk> chunks_;
  std::size_t next_ = 0;
};

/// All the storages on one GPU share these.
struct Staging {
  static std::shared_ptr<Staging> of(int device);
  explicit Staging(int device);

  Lane inward;
  Lane outward;
  /// For kernels that read host memory themselves. One runs at a time.
  Lane reading;
  unsigned multiprocessors = 0;
};

}  // namespace kvatlas::gpu::cuda
