// Answers peers that ask for blocks: it finds the blocks in any tier, and pins them until they have been sent.
#pragma once

#include <unordered_map>

#include "blockmgr/peer_port.hpp"
#include "tier_pools.hpp"

namespace kvatlas::blockmgr {

/// Its methods take TierPools::mutex themselves.
class Lender {
 public:
  /// `port` may be null. Otherwise it must stay until close().
  Lender(TierPools& tiers, PeerPort* port);
  ~Lender() { close(); }
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;

  /// Returns once every loan has ended.
  void close();

 private:
  struct Pin {
    Tier tier;
    NodeId node;
  };

  Loan lend(std::span<const SequenceHash> hashes);
  std::optional<Pin> find(SequenceHash hash) const;
  void pin(Pin pin);
  void unpin(Pin pin);

  TierPools& tiers_;
  PeerPort* port_;
  /// The share of each pool's pins that loans hold, counted in the same way. A pin holds all the blocks before it, so
  /// the size of a map is what peers keep from being evicted.
  std::array<std::unordered_map<NodeId, std::uint32_t>, tier_count> pins_;
};

}  // namespace kvatlas::blockmgr
