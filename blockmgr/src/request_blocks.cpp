#include "request_blocks.hpp"

namespace kvatlas::blockmgr {

CacheHit RequestBlocks::match(const Chain& chain, std::size_t limit) {
  if (!ids_.empty() || !loading_.empty()) return match_;
  Lock lock(cache_->tiers.mutex);
  put_off_ = limit;
  await_peers(lock, chain, Time::min());
  return match_;
}

bool RequestBlocks::fetching(const Chain& chain) const {
  const Lock lock(cache_->tiers.mutex);
  return cache_->fetcher.awaited_until(chain.hashes).has_value();
}

bool RequestBlocks::await_peers(Lock& lock, const Chain& chain, Time deadline) {
  if (!put_off_) return true;
  while (const auto until = cache_->fetcher.awaited_until(std::span(chain.hashes).first(*put_off_))) {
    if (Clock::now() >= deadline) return false;
    cache_->tiers.changed.wait_until(lock, std::min(*until, deadline));
  }
  match_now(lock, chain, *std::exchange(put_off_, std::nullopt));
  return true;
}

void RequestBlocks::match_now(Lock& lock, const Chain& chain, std::size_t limit) {
  TierPools& tiers = cache_->tiers;
  BlockPool& device = tiers.pool(Tier::device);
  std::vector<LowerBlock> sources;
  std::vector<NodeId> targets;
  ids_.reserve(limit + 1);

  generation_ = tiers.generation();
  tiers.requested_blocks += limit;
  for (std::size_t i = 0; i < limit; ++i) {
    device.prefetch_ahead(chain.hashes, i);
    const NodeId node = device.find_child(tail_, chain.hashes[i]);
    const bool held = node != no_node && device[node].held();
    if (held && !tiers.admits(Tier::device, device[node].block, chain.seal(i))) break;
    if (held && loading_.empty()) {
      device.descend(tail_ = node, priority_);
      ids_.push_back(device[node].block);
      continue;
    }
    const bool on_its_way = node != no_node && device[node].pending;
    const LowerBlock source = held ? LowerBlock{Tier::device} : cache_->find_below(chain.hashes[i], chain.seal(i));
    if (!held && source.node == no_node) break;
    if (!on_its_way && device.available() <= sources.size()) break;
    tail_ = device.extend(tail_, chain.hashes[i], chain.locals[i], priority_);
    loading_.push_back({tail_, source.tier});
    if (held || on_its_way) continue;
    device[tail_].pending = true;
    device.pin(tail_);
    tiers.pool(source.tier).pin(source.node);
    sources.push_back(source);
    targets.push_back(tail_);
  }
  registered_ = ids_.size();

  if (!sources.empty()) {
    std::vector<BlockId> room;
    cache_->take_device_blocks(lock, sources.size(), room);
    cache_->onboard(sources, targets, room);
  }
  match_ = hit(loading_.size());
  if (!any_on_its_way()) settle(chain);
}

CacheHit RequestBlocks::hit(std::size_t awaited) const {
  std::array<std::size_t, tier_count> blocks{registered_};
  for (std::size_t i = 0; i < awaited; ++i) ++blocks[index_of(loading_[i].from)];
  return {blocks[0], blocks[1], blocks[2], (registered_ + awaited) * block_size()};
}

bool RequestBlocks::any_on_its_way() const {
  const BlockPool& device = cache_->tiers.pool(Tier::device);
  // The last block is the likeliest to be late.
  return std::any_of(loading_.rbegin(), loading_.rend(),
                     [&](const Awaited& block) { return device[block.node].pending && !device[block.node].held(); });
}

CacheHit RequestBlocks::wait(const Chain& chain) {
  if (loading_.empty() && !put_off_) return match_;
  Lock lock(cache_->tiers.mutex);
  await_peers(lock, chain, Time::max());
  cache_->tiers.changed.wait(lock, [&] { return !any_on_its_way(); });
  if (!loading_.empty()) settle(chain);
  return match_;
}

bool RequestBlocks::wait_for(const Chain& chain, std::chrono::milliseconds timeout) {
  if (loading_.empty() && !put_off_) return true;
  const Time deadline = Clock::now() + timeout;
  Lock lock(cache_->tiers.mutex);
  if (!await_peers(lock, chain, deadline)) return false;
  const auto has_arrived = [&] { return !any_on_its_way(); };
  return timeout.count() > 0 ? cache_->tiers.changed.wait_until(lock, deadline, has_arrived) : has_arrived();
}

void RequestBlocks::settle(const Chain& chain) {
  TierPools& tiers = cache_->tiers;
  BlockPool& device = tiers.pool(Tier::device);
  std::size_t arrived = 0;
  for (; arrived < loading_.size(); ++arrived) {
    // Another request may have filled the node.
    const Node& node = device[loading_[arrived].node];
    if (!node.held() || !tiers.admits(Tier::device, node.block, chain.seal(ids_.size()))) break;
    ids_.push_back(node.block);
  }
  if (arrived < loading_.size()) {
    const NodeId last_good = device[loading_[arrived].node].parent;
    device.pin(last_good);
    device.unpin(std::exchange(tail_, last_good));
    tiers.changed.notify_all();
  }
  match_ = hit(arrived);
  registered_ = ids_.size();
  loading_.clear();
  tiers.counters(Tier::device).hits += match_.device_blocks;
  tiers.counters(Tier::host).hits += match_.host_blocks;
  tiers.counters(Tier::disk).hits += match_.disk_blocks;
  if (generation_ == tiers.generation()) offer(chain, 0);
}

void RequestBlocks::offer(const Chain& chain, std::size_t first) {
  const std::size_t counted = offered_ - std::min(offered_, first);
  cache_->offloader.offer(
      {chain.run(first, registered_), std::span(ids_).subspan(first, registered_ - first), priority_, counted}, trail_);
  offered_ = std::max(offered_, registered_);
}

bool RequestBlocks::allocate(std::size_t blocks) {
  if (blocks <= ids_.size()) return true;
  Lock lock(cache_->tiers.mutex);
  if (blocks - ids_.size() > cache_->tiers.pool(Tier::device).available()) return false;
  if (ids_.empty()) generation_ = cache_->tiers.generation();
  cache_->take_device_blocks(lock, blocks - ids_.size(), ids_);
  return true;
}

void RequestBlocks::commit(const Chain& chain, std::size_t blocks) {
  if (blocks <= registered_) return;
  TierPools& tiers = cache_->tiers;
  BlockPool& device = tiers.pool(Tier::device);
  const Lock lock(tiers.mutex);
  // What was begun before a reset may come from other weights.
  if (generation_ != tiers.generation()) return;
  const std::size_t first = registered_;
  const std::size_t was_free = device.free();
  for (; registered_ < blocks; ++registered_) {
    device.prefetch_ahead(chain.hashes, registered_);
    const SequenceHash hash = chain.hashes[registered_];
    const Seal seal = chain.seal(registered_);
    const NodeId twin = seal ? device.find_held(hash) : no_node;
    tail_ = twin == no_node || tiers.admits(Tier::device, device[twin].block, seal)
                ? device.extend(tail_, hash, chain.locals[registered_], priority_)
                : device.extend_detached(tail_, hash, chain.locals[registered_]);
    tiers.fill(Tier::device, tail_, ids_[registered_], seal);
    ids_[registered_] = device[tail_].block;
  }
  tiers.flush();
  if (device.free() > was_free) tiers.changed.notify_all();
  offer(chain, first);
}

void RequestBlocks::release() {
  put_off_.reset();
  if (ids_.empty() && loading_.empty()) return;
  TierPools& tiers = cache_->tiers;
  BlockPool& device = tiers.pool(Tier::device);
  const Lock lock(tiers.mutex);
  for (std::size_t i = ids_.size(); i-- > registered_;) device.give_back(ids_[i]);
  device.unpin(std::exchange(tail_, no_node));
  cache_->offloader.release(trail_);
  tiers.changed.notify_all();
  ids_.clear();
  loading_.clear();
  registered_ = 0;
  match_ = {};
}

}  // namespace kvatlas::blockmgr
