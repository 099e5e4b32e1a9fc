// What a benchmark or a test needs around the transfer engine: the plain ways to move blocks, a check of the bytes that
// shares no copying code with the engine, and work for a compute stream.
#pragma once

#include "gpu/runs.hpp"

namespace kvatlas::gpu {

enum class Baseline : std::uint8_t {
  /// A copy call for each piece.
  copy_each,
  /// One cudaMemcpyBatchAsync for all the pieces, as vLLM does.
  copy_batch,
  /// A kernel that reads or writes host memory itself, from tables of pointers, as KVBM does.
  direct_kernel,
};

/// The pieces in which whole blocks move between two storages in memory.
std::vector<Piece> pieces_between(const Storage& from, const Storage& to);

/// Works on the memory that Storage::allocate gives as device or pinned. Each call waits for its work unless it says
/// otherwise. One thread may multiply while another moves blocks.
class Probe {
 public:
  /// For this GPU, or for the ordinary memory that stands in.
  static std::unique_ptr<Probe> open(int device = 0);
  virtual ~Probe() = default;

  virtual std::string name() const = 0;

  /// One plain copy, to or from any memory.
  virtual void copy(void* to, const void* from, std::size_t bytes) = 0;
  virtual bool supports(Baseline baseline) const = 0;
  virtual void move(Baseline baseline, std::span<const Piece> pieces, std::span<const BlockMove> moves) = 0;

  /// Fills the sources of these moves with words that depend on their address and `seed`. Pieces hold whole words.
  virtual void scramble(std::span<const Piece> pieces, std::span<const BlockMove> moves, std::uint64_t seed) = 0;
  /// How many 8-byte words differ between the two ends of these moves.
  virtual std::uint64_t differences(std::span<const Piece> pieces, std::span<const BlockMove> moves) = 0;

  virtual Stream compute_stream() const = 0;
  /// Starts a kernel on the compute stream that waits for a while and then copies. Returns at once.
  virtual void start_slow_copy(void* to, const void* from, std::size_t bytes) = 0;
  /// Runs 64 x 8192 x 8192 products in bf16 on the compute stream for about 0.1 s, and returns the seconds that one
  /// took. Nothing if there is no cuBLAS to load.
  virtual std::optional<double> time_decode_product() = 0;
};

/// Defined only in a build with CUDA.
std::unique_ptr<Probe> open_cuda_probe(int device);

}  // namespace kvatlas::gpu
