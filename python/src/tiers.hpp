#pragma once

#include <nanobind/ndarray.h>
#include <kvatlas/blockmgr/block_manager.hpp>
#include <kvatlas/blockmgr/worker.hpp>

#include "python/src/bindings.hpp"

namespace kvatlas::python {

/// Blocks in memory, and how to see them as tensors.
struct BlockMemory {
  Held<gpu::Storage> storage;
  nb::dlpack::dtype dtype;
  /// Of one layer of one block. Empty if the blocks are not plain arrays of equal layers.
  std::vector<std::size_t> layer_shape;
};

/// A worker or a leader.
using Tiers = Held<TierStorage>;

struct Manager : Held<BlockManager> {
  using Held::Held;
};

}  // namespace kvatlas::python
