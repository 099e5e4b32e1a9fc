
#include "decode_product.hpp"
#include "gpu/host_memory.hpp"
#include "probe/probe.hpp"
#include "probe_kernels.hpp"

namespace kvatlas::gpu {
namespace cuda {
namespace {

class CudaProbe final : public Probe {
 public:
  explicit CudaProbe(int device)
      : device_(device),
        copies_(make_stream(device, Priority::low)),
        compute_(make_stream(device, Priority::low)),
        counter_(allocate(sizeof(unsigned long long), device)) {}

  std::string name() const override {
    const DeviceScope scope(device_);
    cudaDeviceProp properties{};
    check(cudaGetDeviceProperties(&properties, device_), "examine the GPU");
    return properties.name;
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    const DeviceScope scope(device_);
    finish(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, copies_.get()), "copy");
  }

  bool supports(Baseline baseline) const override { return baseline != Baseline::copy_batch || has_batch_copy(); }

  void move(Baseline baseline, std::span<const Piece> pieces, std::span<const BlockMove> moves) override {
    const DeviceScope scope(device_);
    if (baseline == Baseline::direct_kernel) {
      return finish(launch_pair_copy(table(pieces, moves), pieces.size() * moves.size(), copies_.get()), "copy");
    }
    CopyBatch batch(pieces, moves);
    baseline == Baseline::copy_batch ? batch.submit(copies_.get()) : batch.submit_one_by_one(copies_.get());
    finish(cudaSuccess, "copy");
  }

  void scramble(std::span<const Piece> pieces, std::span<const BlockMove> moves, std::uint64_t seed) override {
    const DeviceScope scope(device_);
    finish(launch_scramble(table(pieces, moves), pieces.size() * moves.size(), seed, copies_.get()), "fill blocks");
  }

  std::uint64_t differences(std::span<const Piece> pieces, std::span<const BlockMove> moves) override {
    const DeviceScope scope(device_);
    unsigned long long count = 0;
    auto* counter = reinterpret_cast<unsigned long long*>(counter_.get());
    copy(counter, &count, sizeof(count));
    finish(launch_compare(table(pieces, moves), pieces.size() * moves.size(), counter, copies_.get()),
           "compare blocks");
    copy(&count, counter, sizeof(count));
    return count;
  }

  Stream compute_stream() const override { return to_stream(compute_.get()); }

  void start_slow_copy(void* to, const void* from, std::size_t bytes) override {
    const DeviceScope scope(device_);
    const Pair pair{static_cast<std::byte*>(const_cast<void*>(from)), static_cast<std::byte*>(to), bytes};
    check(launch_slow_copy(pair, compute_.get()), "launch a kernel");
  }

  std::optional<double> time_decode_product() override {
    if (!product_) product_ = DecodeProduct::create(device_, compute_.get());
    return product_ ? std::optional(product_->time()) : std::nullopt;
  }

 private:
  void finish(cudaError_t started, const char* action) {
    check(started, action);
    check(cudaStreamSynchronize(copies_.get()), action);
  }

  /// A pair for each piece of each block, in pinned memory.
  const Pair* table(std::span<const Piece> pieces, std::span<const BlockMove> moves) {
    if (const std::size_t count = pieces.size() * moves.size(); count > table_capacity_) {
      table_ = allocate_pinned(count * sizeof(Pair), device_);
      table_capacity_ = count;
    }
    auto* next = reinterpret_cast<Pair*>(table_.get());
    for (const BlockMove move : moves) {
      for (const Piece& piece : pieces) *next++ = {piece.from.at(move.from), piece.to.at(move.to), piece.size()};
    }
    return reinterpret_cast<const Pair*>(table_.get());
  }

  int device_;
  StreamPtr copies_;
  StreamPtr compute_;
  std::shared_ptr<std::byte> counter_;
  std::shared_ptr<std::byte> table_;
  std::size_t table_capacity_ = 0;
  std::unique_ptr<DecodeProduct> product_;
};

}  // namespace
}  // namespace cuda

std::unique_ptr<Probe> open_cuda_probe(int device) { return std::make_unique<cuda::CudaProbe>(device); }

}  // namespace kvatlas::gpu
