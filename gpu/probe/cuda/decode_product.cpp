#include "decode_product.hpp"

#include <dlfcn.h>
#include <fmt/core.h>
#include <library_types.h>

#include <stdexcept>

#include "base/time.hpp"
#include "probe_kernels.hpp"

namespace kvatlas::gpu::cuda {
namespace {

constexpr int rows = 64, width = 8192, weight_matrices = 4;
constexpr std::size_t products_per_graph = 40, graphs_in_flight = 3;
constexpr std::chrono::milliseconds window{100};
constexpr std::size_t weight_bytes = std::size_t{2} * width * width, row_bytes = std::size_t{2} * rows * width;

// The values of cuBLAS's enumerations.
constexpr int op_none = 0, op_transpose = 1, compute_32f = 68, default_algorithm = -1;

void* load_cublas() {
  const std::string name = fmt::format("libcublas.so.{}", CUDART_VERSION / 1000);
  void* library = dlopen(name.c_str(), RTLD_NOW);
  return library ? library : dlopen(("/usr/local/cuda/lib64/" + name).c_str(), RTLD_NOW);
}

/// Calls a cuBLAS function whose parameters have exactly the types of these arguments.
template <typename... Args>
int call(void* library, const char* name, Args... args) {
  auto* function = reinterpret_cast<int (*)(Args...)>(dlsym(library, name));
  return function ? function(args...) : -1;
}

void check_cublas(int status, const char* action) {
  if (status != 0) throw std::runtime_error(fmt::format("cuBLAS could not {}: status {}", action, status));
}

std::shared_ptr<CUevent_st> record_time(cudaStream_t stream) {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "create an event");
  std::shared_ptr<CUevent_st> owner(event, cudaEventDestroy);
  check(cudaEventRecord(event, stream), "record an event");
  return owner;
}

}  // namespace

std::unique_ptr<DecodeProduct> DecodeProduct::create(int device, cudaStream_t stream) {
  static void* const library = load_cublas();
  if (!library) return nullptr;
  const DeviceScope scope(device);
  auto product = std::make_unique<DecodeProduct>();
  product->device_ = device;
  product->stream_ = stream;
  product->memory_ = allocate(weight_matrices * weight_bytes + 2 * row_bytes, device);
  std::byte *weights = product->memory_.get(), *input = weights + weight_matrices * weight_bytes;
  check(launch_random_bf16(weights, weight_matrices * weight_bytes + row_bytes, stream), "fill the matrices");

  void* handle = nullptr;
  check_cublas(call(library, "cublasCreate_v2", &handle), "start");
  product->cublas_.reset(handle, [device](void* done) {
    const DeviceScope scope(device, std::nothrow);
    call(library, "cublasDestroy_v2", done);
  });
  check_cublas(call(library, "cublasSetStream_v2", handle, stream), "use the stream");
  const auto multiply = [&](std::size_t turn) {
    const float one = 1, zero = 0;
    check_cublas(call(library, "cublasGemmEx", handle, op_transpose, op_none, width, rows, width, &one,
                      weights + turn % weight_matrices * weight_bytes, CUDA_R_16BF, width, input, CUDA_R_16BF, width,
                      &zero, input + row_bytes, CUDA_R_16BF, width, compute_32f, default_algorithm),
                 "multiply");
  };

  multiply(0);  // loads the kernel, which a capture may not do
  cudaGraph_t graph = nullptr;
  check(cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed), "capture a graph");
  for (std::size_t turn = 0; turn < products_per_graph; ++turn) multiply(turn);
  check(cudaStreamEndCapture(stream, &graph), "capture a graph");
  const std::shared_ptr<CUgraph_st> captured(graph, cudaGraphDestroy);
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiate(&executable, graph), "prepare a graph");
  product->graph_.reset(executable, [device](cudaGraphExec_t done) {
    const DeviceScope scope(device, std::nothrow);
    cudaGraphExecDestroy(done);
  });
  return product;
}

double DecodeProduct::time() {
  const DeviceScope scope(device_);
  // A mark follows each replay. The GPU is kept a few replays ahead, so that it never waits for this thread.
  std::vector<std::shared_ptr<CUevent_st>> marks;
  const auto end = Clock::now() + window;
  while (marks.size() < graphs_in_flight || Clock::now() < end) {
    check(cudaGraphLaunch(graph_.get(), stream_), "launch a graph");
    marks.push_back(record_time(stream_));
    if (marks.size() < graphs_in_flight) continue;
    check(cudaEventSynchronize(marks[marks.size() - graphs_in_flight].get()), "finish the products");
  }
  float milliseconds = 0;
  check(cudaStreamSynchronize(stream_), "finish the products");
  check(cudaEventElapsedTime(&milliseconds, marks.front().get(), marks.back().get()), "time the products");
  return milliseconds / 1e3 / static_cast<double>((marks.size() - 1) * products_per_graph);
}

}  // namespace kvatlas::gpu::cuda
