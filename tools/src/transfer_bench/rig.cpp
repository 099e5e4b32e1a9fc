#include "rig.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <numeric>

#include "base/time.hpp"

namespace kvatlas::transfer_bench {

Rig::Rig(const Options& options) : options(options), probe(gpu::Probe::open(static_cast<int>(options.device))) {}

StoragePtr Rig::allocate(gpu::Memory memory, const gpu::Layout& layout) const {
  return gpu::Storage::allocate(memory, layout, static_cast<int>(options.device));
}

Moves Rig::random_moves(const gpu::Storage& from, const gpu::Storage& to, std::uint32_t count) {
  const auto shuffled = [this](const gpu::Storage& storage) {
    std::vector<std::uint32_t> blocks(storage.layout().blocks());
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), random_);
    return blocks;
  };
  const auto sources = shuffled(from), targets = shuffled(to);
  Moves moves;
  for (std::uint32_t i = 0; i < count; ++i) moves.push_back({sources[i], targets[i]});
  return moves;
}

void Rig::scramble(std::span<const gpu::Piece> pieces, const Moves& moves) {
  probe->scramble(pieces, moves, random_());
}

void Rig::verify(std::span<const gpu::Piece> pieces, const Moves& moves, const std::string& method) {
  if (const std::uint64_t wrong = probe->differences(pieces, moves)) {
    throw std::runtime_error(fmt::format("{} words are wrong after a transfer by {}", wrong, method));
  }
  verified_bytes += moves.size() * pieces.back().from.content.end;
}

gpu::TransferResult Rig::transfer(gpu::Transfer transfer) {
  gpu::TransferResult result = engine_.submit(std::move(transfer)).wait();
  if (!result.ok()) throw std::runtime_error(result.error);
  return result;
}

double seconds_of(const std::function<void()>& action) {
  const auto start = Clock::now();
  action();
  return to_seconds(Clock::now() - start);
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return (values[(values.size() - 1) / 2] + values[values.size() / 2]) / 2;
}

Report measure(const Options& options) {
  // Llama 3 70B on one of eight GPUs has pieces of 4 KiB, and Llama 3 8B on a single GPU has pieces of 32 KiB.
  const gpu::BlockShape small{.layers = options.quick ? 4U : 80U, .inner = 128};
  const gpu::BlockShape large{.layers = options.quick ? 1U : 32U, .inner = 8 * 128};
  Rig rig(options);
  Report report{.hardware = rig.probe->name(), .gpu = gpu::why_no_gpu().empty()};
  fmt::print(stderr, "measuring {}\n", report.hardware);
  report.disk = measure_disk(rig, large);
  for (const gpu::BlockShape& shape : {small, large}) {
    std::ranges::move(measure_scattered(rig, shape), std::back_inserter(report.scattered));
  }
  report.verified_bytes = rig.verified_bytes;
  return report;
}

}  // namespace kvatlas::transfer_bench
