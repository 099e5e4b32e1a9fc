#pragma once

#include "gpu/cuda/runtime.hpp"

namespace kvatlas::gpu::cuda {

/// The matrix products of a decode step, 64 x 8192 x 8192 in bf16, replayed as a CUDA graph. Four weight matrices take
/// turns, so that none stays in the cache. cuBLAS is loaded at run time, since nothing else needs it.
class DecodeProduct {
 public:
  /// Null if there is no cuBLAS.
  static std::unique_ptr<DecodeProduct> create(int device, cudaStream_t stream);

  /// Multiplies for about 0.1 s, and returns the seconds that one product took by the GPU's clock.
  double time();

 private:
  int device_ = 0;
  cudaStream_t stream_ = nullptr;
  std::shared_ptr<std::byte> memory_;
  std::shared_ptr<void> cublas_;
  std::shared_ptr<CUgraphExec_st> graph_;
};

}  // namespace kvatlas::gpu::cuda
