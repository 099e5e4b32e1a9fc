#include "lender.hpp"

#include <utility>

namespace kvatlas::blockmgr {

Lender::Lender(TierPools& tiers, PeerPort* port) : tiers_(tiers), port_(port) {
  if (port_ != nullptr) port_->lend_through(std::bind_front(&Lender::lend, this));
}

void Lender::close() {
  if (port_ != nullptr) std::exchange(port_, nullptr)->lend_through(nullptr);
}

Loan Lender::lend(std::span<const SequenceHash> hashes) {
  Loan loan;
  std::vector<Pin> pins;
  Lock lock(tiers_.mutex);
  for (const SequenceHash hash : hashes) {
    const std::optional<Pin> found = find(hash);
    if (!found) break;
    const BlockPool& pool = tiers_.pool(found->tier);
    pin(*found);
    loan.busy = 2 * pins_[index_of(found->tier)].size() > pool.capacity();
    if (loan.busy) {
      unpin(*found);
      break;
    }
    pins.push_back(*found);
    const BlockId block = pool[found->node].block;
    loan.blocks.push_back({found->tier, block, tiers_.key(found->tier, found->node), tiers_.seal(found->tier, block)});
  }
  tiers_.peer_stats.lent_blocks += pins.size();
  lock.unlock();

  loan.pins = std::shared_ptr<void>(nullptr, [this, pins = std::move(pins)](void*) {
    const Lock held(tiers_.mutex);
    for (const Pin& each : pins) unpin(each);
    tiers_.changed.notify_all();
  });
  return loan;
}

// The host tier comes first, since its blocks are sent from where they lie.
std::optional<Lender::Pin> Lender::find(SequenceHash hash) const {
  for (const Tier tier : {Tier::host, Tier::device, Tier::disk}) {
    const BlockPool& pool = tiers_.pool(tier);
    const NodeId node = pool.find_held(hash);
    if (node != no_node && tiers_.seal(tier, pool[node].block)) return Pin{tier, node};
  }
  return std::nullopt;
}

void Lender::pin(Pin pin) {
  BlockPool& pool = tiers_.pool(pin.tier);
  pool.pin(pin.node);
  for (NodeId node = pin.node; node != no_node && pins_[index_of(pin.tier)][node]++ == 0;) node = pool[node].parent;
}

void Lender::unpin(Pin pin) {
  BlockPool& pool = tiers_.pool(pin.tier);
  auto& pins = pins_[index_of(pin.tier)];
  for (NodeId node = pin.node; node != no_node && --pins[node] == 0; node = pool[node].parent) pins.erase(node);
  pool.unpin(pin.node);
}

}  // namespace kvatlas::blockmgr
