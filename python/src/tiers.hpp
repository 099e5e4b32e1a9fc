#pragma once

#include <nanobind/ndarray.h>
#include <kvatlas/blockmgr/block_manager.hpp>
#include <kvatlas/blockmgr/worker.hpp>

#include "bindings.hpp"

namespace kvatlas::python {

/// Blocks in memory, and how to see them as tensors.
struct BlockMemory {
  Held<gpu::Storage> storage;
  nb::dlpack::dtype dtype;
  /// Of one layer of one block. Empty if the blocks are not plain arrays of equal layers.
  std::vector<std::size_t> layer_shape;
  /// The data types and axes, which decide what a block's bytes on disk mean.
  std::string format;
};

/// A worker or a leader.
struct Tiers : Held<TierStorage> {
  using Held::Held;

  bool has_lower_tiers() const { return share()->capacity(Tier::host) > 0 || share()->capacity(Tier::disk) > 0; }

  /// The storage, for one manager at a time. Throws std::invalid_argument while an earlier share is in use.
  std::shared_ptr<TierStorage> share_exclusively() {
    if (!user_.expired()) throw std::invalid_argument("another block manager uses these tiers; close it first");
    const auto user = std::make_shared<std::shared_ptr<TierStorage>>(share());
    user_ = user;
    return {user, user->get()};
  }

 private:
  std::weak_ptr<void> user_;
};

struct Manager : Held<BlockManager> {
  using Held::Held;
};

}  // namespace kvatlas::python
