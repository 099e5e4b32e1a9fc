// Stands in for an engine's KV cache: real bytes, which the tiers move and the mock engine checks.
#pragma once

#include <kvatlas/blockmgr/tier_storage.hpp>

#include "tools/mock/options.hpp"

namespace kvatlas::gpu {
class Storage;
}

namespace kvatlas::mock {

/// Each block holds 256 bytes that depend on its sequence hash and on their position.
class BlockBytes {
 public:
  /// Sets up one rank's device memory and lower tiers. Throws std::runtime_error if the folder cannot be used.
  BlockBytes(const Options& options, std::uint32_t dp_rank);

  const std::shared_ptr<TierStorage>& tiers() const { return tiers_; }

  void compute(BlockId block, SequenceHash hash);
  bool holds(BlockId block, SequenceHash hash) const;

 private:
  std::shared_ptr<gpu::Storage> device_;
  std::shared_ptr<TierStorage> tiers_;
};

}  // namespace kvatlas::mock
