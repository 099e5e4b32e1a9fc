#include "gpu/cuda/runtime.hpp"

#include <dlfcn.h>
#include <fmt/core.h>

#include <array>
#include <stdexcept>

namespace kvatlas::gpu::cuda {
namespace {

/// A function of the driver, which the runtime has loaded by the time that a GPU is found.
template <typename Function>
Function* driver_function(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return reinterpret_cast<Function*>(dlsym(library, name));
}

class Events final : public Fence::Event {
 public:
  explicit Events(int device) : device_(device) {}

  ~Events() override {
    const DeviceScope scope(device_, std::nothrow);
    for (cudaEvent_t event : events_) cudaEventDestroy(event);
  }

  void add(cudaStream_t stream) {
    cudaEvent_t event = nullptr;
    check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync), "create an event");
    events_.push_back(event);
    check(cudaEventRecord(event, stream), "record an event on the stream");
  }

  bool passed() const override {
    const DeviceScope scope(device_);
    for (cudaEvent_t event : events_) {
      const cudaError_t status = cudaEventQuery(event);
      if (status == cudaErrorNotReady) return false;
      check(status, "finish the GPU's work");
    }
    return true;
  }

  void wait() const override {
    const DeviceScope scope(device_);
    for (cudaEvent_t event : events_) check(cudaEventSynchronize(event), "finish the GPU's work");
  }

  void order_before(Stream stream) const override {
    const DeviceScope scope(device_);
    for (cudaEvent_t event : events_) {
      check(cudaStreamWaitEvent(reinterpret_cast<cudaStream_t>(stream), event), "make the stream wait");
    }
  }

 private:
  int device_;
  std::vector<cudaEvent_t> events_;
};

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report it again
  throw std::runtime_error(fmt::format("CUDA could not {}: {}", action, cudaGetErrorString(status)));
}

DeviceScope::DeviceScope(int device, std::nothrow_t) noexcept {
  static auto* const get_context = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  get_context(&previous_);
  status_ = cudaSetDevice(device);
  if (status_ == cudaSuccess) cudaThreadExchangeStreamCaptureMode(&capture_mode_);
}

DeviceScope::DeviceScope(int device) : DeviceScope(device, std::nothrow) {
  if (status_ != cudaSuccess) check(status_, fmt::format("use GPU {}", device).c_str());
}

DeviceScope::~DeviceScope() {
  // Going back by cudaSetDevice would create a context, of several hundred MB, on a GPU that the thread never used.
  static auto* const set_context = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  if (status_ != cudaSuccess) return;
  cudaThreadExchangeStreamCaptureMode(&capture_mode_);
  set_context(previous_);
}

Driver::Place place_of(const void* address) {
  static auto* const query = driver_function<decltype(cuPointerGetAttributes)>("cuPointerGetAttributes");
  unsigned type = 0;
  int device = 0;
  std::array names{CU_POINTER_ATTRIBUTE_MEMORY_TYPE, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL};
  std::array<void*, 2> values{&type, &device};
  query(names.size(), names.data(), values.data(), reinterpret_cast<CUdeviceptr>(address));
  if (type == CU_MEMORYTYPE_DEVICE) return {Memory::device, device};
  if (type == CU_MEMORYTYPE_HOST) return {Memory::pinned, device};
  return {Memory::ordinary, 0};
}

std::byte* device_address_of(std::byte* pinned, int device) {
  const DeviceScope scope(device);
  void* address = nullptr;
  if (cudaHostGetDevicePointer(&address, pinned, 0) == cudaSuccess) return static_cast<std::byte*>(address);
  cudaGetLastError();
  return nullptr;
}

StreamPtr make_stream(int device, Priority priority) {
  const DeviceScope scope(device);
  int low = 0, high = 0;
  check(cudaDeviceGetStreamPriorityRange(&low, &high), "read the stream priorities");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, priority == Priority::high ? high : low),
        "create a stream");
  return {stream, [device](cudaStream_t done) {
            const DeviceScope scope(device, std::nothrow);
            cudaStreamDestroy(done);
          }};
}

std::shared_ptr<std::byte> allocate(std::size_t bytes, int device) {
  const DeviceScope scope(device);
  void* memory = nullptr;
  check(cudaMalloc(&memory, bytes), fmt::format("allocate {} bytes on GPU {}", bytes, device).c_str());
  return {static_cast<std::byte*>(memory), [device](std::byte* done) {
            const DeviceScope scope(device, std::nothrow);
            cudaFree(done);
          }};
}

EventPtr record(std::span<const cudaStream_t> streams, int device) {
  const DeviceScope scope(device);
  auto events = std::make_shared<Events>(device);
  for (cudaStream_t stream : streams) events->add(stream);
  return events;
}

bool has_batch_copy() {
  static const bool found = [] {
    constexpr int first_version = 12080;
    int version = 0;
    return CUDART_VERSION >= first_version && cudaDriverGetVersion(&version) == cudaSuccess && version >= first_version;
  }();
  return found;
}

CopyBatch::CopyBatch(std::span<const Piece> pieces, std::span<const BlockMove> moves) {
  const auto end = [this](const std::vector<void*>& starts) {
    return static_cast<std::byte*>(starts.back()) + sizes_.back();
  };
  for (const BlockMove move : moves) {
    for (const Piece& piece : pieces) {
      std::byte *source = piece.from.at(move.from), *target = piece.to.at(move.to);
      // Only a single run is sure to lie in one allocation, which a copy must.
      if (pieces.size() == 1 && !sizes_.empty() && end(sources_) == source && end(targets_) == target) {
        sizes_.back() += piece.size();
        continue;
      }
      sources_.push_back(source);
      targets_.push_back(target);
      sizes_.push_back(piece.size());
    }
  }
}

void CopyBatch::submit(cudaStream_t stream) {
  if (sizes_.size() <= 1 || !has_batch_copy()) return submit_one_by_one(stream);
#if CUDART_VERSION >= 12080
  cudaMemcpyAttributes attributes{};
  attributes.srcAccessOrder = cudaMemcpySrcAccessOrderStream;
  attributes.flags = cudaMemcpyFlagPreferOverlapWithCompute;
  std::size_t first = 0;
#if CUDART_VERSION >= 13000
  const cudaError_t status = cudaMemcpyBatchAsync(targets_.data(), sources_.data(), sizes_.data(), sizes_.size(),
                                                  &attributes, &first, 1, stream);
#else
  std::size_t failed = 0;
  const cudaError_t status = cudaMemcpyBatchAsync(targets_.data(), sources_.data(), sizes_.data(), sizes_.size(),
                                                  &attributes, &first, 1, &failed, stream);
#endif
  check(status, "start a batch of copies");
#endif
}

void CopyBatch::submit_one_by_one(cudaStream_t stream) const {
  for (std::size_t i = 0; i < sizes_.size(); ++i) {
    check(cudaMemcpyAsync(targets_[i], sources_[i], sizes_[i], cudaMemcpyDefault, stream), "start a copy");
  }
}

}  // namespace kvatlas::gpu::cuda
