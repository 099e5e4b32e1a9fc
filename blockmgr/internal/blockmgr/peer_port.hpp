// What a block manager needs of a storage that has peers, beside its fetches, which are copy orders.
#pragma once

#include <kvatlas/blockmgr/tier_storage.hpp>

#include <span>

namespace kvatlas::blockmgr {

struct LentBlock {
  Tier tier = Tier::host;
  BlockId id{};
  BlockKey key;
  Seal seal;
};

/// The first of the blocks that a peer asked for. They stay as they are while a copy of `pins` lives.
struct Loan {
  std::vector<LentBlock> blocks;
  /// The next block is there too, but peers have pinned as much as they may.
  bool busy = false;
  std::shared_ptr<void> pins;
};

/// It is called from several threads at once.
using Lend = std::function<Loan(std::span<const SequenceHash>)>;

class PeerPort {
 public:
  virtual PeerInfo info() const = 0;
  /// Peers get nothing while `lend` is null. It returns once the loans of the earlier function have ended.
  virtual void lend_through(Lend lend) = 0;

 protected:
  ~PeerPort() = default;
};

}  // namespace kvatlas::blockmgr
