#pragma once

#include <random>

#include "probe/probe.hpp"
#include "tools/transfer_bench/transfer_bench.hpp"

namespace kvatlas::transfer_bench {

using Moves = std::vector<gpu::BlockMove>;
using StoragePtr = std::shared_ptr<gpu::Storage>;

/// What all the measurements share.
class Rig {
 public:
  explicit Rig(const Options& options);

  StoragePtr allocate(gpu::Memory memory, const gpu::Layout& layout) const;
  /// Picks `count` moves at random. No block occurs twice as a source, or twice as a target.
  Moves random_moves(const gpu::Storage& from, const gpu::Storage& to, std::uint32_t count);

  /// Gives the sources of these moves bytes that no block has had before.
  void scramble(std::span<const gpu::Piece> pieces, const Moves& moves);
  /// Throws unless both ends of these moves are equal.
  void verify(std::span<const gpu::Piece> pieces, const Moves& moves, const std::string& method);
  /// Waits for the transfer, and throws if it fails.
  gpu::TransferResult transfer(gpu::Transfer transfer);

  const Options options;
  const std::unique_ptr<gpu::Probe> probe;
  std::uint64_t verified_bytes = 0;

 private:
  gpu::TransferEngine engine_;
  std::mt19937_64 random_;
};

double seconds_of(const std::function<void()>& action);
double median(std::vector<double> values);

/// Both directions and both batch sizes, for a GPU cache of this shape.
std::vector<Scattered> measure_scattered(Rig& rig, const gpu::BlockShape& shape);
Disk measure_disk(Rig& rig, const gpu::BlockShape& shape);

}  // namespace kvatlas::transfer_bench
