// Ownership and errors for the CUDA runtime.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include "gpu/driver.hpp"

namespace kvatlas::gpu::cuda {

/// Throws std::runtime_error, saying that it could not do `action`, unless `status` is success.
void check(cudaError_t status, const char* action);

/// Makes a GPU current, and then leaves the thread as it found it. Every CUDA call is made within one.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  /// For destructors: if the GPU is gone, so is all that they would free.
  DeviceScope(int device, std::nothrow_t) noexcept;
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  CUcontext previous_ = nullptr;
  // Relaxed, or else our calls would spoil a CUDA graph that the engine captures on another thread.
  cudaStreamCaptureMode capture_mode_ = cudaStreamCaptureModeRelaxed;
  cudaError_t status_;
};

/// Unlike the runtime's own query, this makes no context on GPU 0 as a side effect.
Driver::Place place_of(const void* address);

/// How a kernel on `device` addresses this pinned memory. Null if it cannot.
std::byte* device_address_of(std::byte* pinned, int device);

enum class Priority : std::uint8_t { low, high };

using StreamPtr = std::shared_ptr<CUstream_st>;

/// A stream that does not wait for the default stream.
StreamPtr make_stream(int device, Priority priority);

inline Stream to_stream(cudaStream_t stream) { return Stream{reinterpret_cast<std::uintptr_t>(stream)}; }

/// Uninitialised device memory.
std::shared_ptr<std::byte> allocate(std::size_t bytes, int device);

/// Passes once each of the streams has done the work that it has now.
EventPtr record(std::span<const cudaStream_t> streams, int device);

/// Whether the toolkit and the driver both have cudaMemcpyBatchAsync.
bool has_batch_copy();

/// Copies that go to the GPU's copy engines in one call, where has_batch_copy(), and one by one elsewhere.
class CopyBatch {
 public:
  CopyBatch(std::span<const Piece> pieces, std::span<const BlockMove> moves);

  void submit(cudaStream_t stream);
  void submit_one_by_one(cudaStream_t stream) const;

 private:
  std::vector<void*> targets_;
  std::vector<void*> sources_;
  std::vector<std::size_t> sizes_;
};

}  // namespace kvatlas::gpu::cuda
