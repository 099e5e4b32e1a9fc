#include <kvatlas/blockmgr/offload_slot.hpp>

#include "blockmgr/group_tag.hpp"
#include "cache.hpp"

#include <fmt/core.h>

#include <ranges>
#include <unordered_map>

namespace kvatlas {

using blockmgr::Lock;
using blockmgr::LowerBlock;

class OffloadSlot::Impl {
 public:
  /// Shared with the jobs, which may outlive the slot. Guarded by TierPools::mutex.
  struct Load {
    std::size_t unfinished = 0;
    /// The position of the first block that failed, or else the number of blocks.
    std::size_t good = 0;
  };

  Impl(std::shared_ptr<blockmgr::Cache> shared, Priority request_priority)
      : cache(std::move(shared)), priority(request_priority) {
    const Lock held = lock();
    generation = cache->tiers.generation();
  }
  ~Impl() { release(); }

  Lock lock() const { return Lock(cache->tiers.mutex); }

  void unpin_matched(std::size_t first = 0) {
    for (const LowerBlock& source : std::span(matched).subspan(first))
      cache->tiers.pool(source.tier).unpin(source.node);
    matched.resize(first);
  }

  void release() {
    const Lock held = lock();
    unpin_matched();
    stop_reading_ahead();
    // A later block is of no use without the earlier ones of its group, so it is released, and evicted, first.
    for (blockmgr::Trail& other : other_trails | std::views::reverse) cache->offloader.release(other);
    cache->offloader.release(trail);
    cache->tiers.changed.notify_all();
  }

  void stop_reading_ahead() {
    if (std::exchange(reads_ahead, false)) cache->read_ahead.cancel(this);
  }

  blockmgr::Leaf leaf_of(GroupBlock block) const {
    if (block.group >= max_cache_groups || block.end == 0 || block.end > chain.size() * cache->block_size) {
      throw std::invalid_argument(
          fmt::format("there is no block of group {} that ends after {} tokens: the slot's chain has {} tokens",
                      block.group, block.end, chain.size() * cache->block_size));
    }
    const std::size_t parent = (block.end - 1) / cache->block_size;
    const auto shortfall = static_cast<std::uint32_t>((parent + 1) * cache->block_size - block.end);
    const LocalHash local = blockmgr::GroupTag{block.group, shortfall}.local_hash();
    return {parent, local, sequence_hash(chain.hashes[parent], local)};
  }

  std::vector<blockmgr::Leaf> leaves_of(std::span<const GroupBlock> blocks) const {
    std::vector<blockmgr::Leaf> leaves;
    leaves.reserve(blocks.size());
    for (const GroupBlock block : blocks) leaves.push_back(leaf_of(block));
    return leaves;
  }

  /// Takes over the pins of as many matched blocks as there are device blocks, once those may be written.
  std::vector<LowerBlock> take_matched(Lock& held, std::span<const BlockId> device_blocks) {
    cache->check_device_blocks(device_blocks);
    if (device_blocks.size() > matched.size()) {
      throw std::invalid_argument(
          fmt::format("cannot load {} blocks: {} were matched", device_blocks.size(), matched.size()));
    }
    stop_reading_ahead();
    cache->offloader.reclaim(held, device_blocks, blockmgr::engine_patience);
    unpin_matched(device_blocks.size());
    return std::exchange(matched, {});
  }

  /// How many of the leading seals belong to held blocks that follow each other, and where the last of those is.
  std::pair<std::size_t, LowerBlock> find_run(std::span<const Seal> seals) const {
    LowerBlock last;
    for (std::size_t i = 0; i < seals.size(); ++i) {
      LowerBlock next{Tier::host, cache->tiers.find_sealed(Tier::host, seals[i])};
      if (next.node == blockmgr::no_node) next = {Tier::disk, cache->tiers.find_sealed(Tier::disk, seals[i])};
      if (next.node == blockmgr::no_node ||
          (i > 0 && cache->tiers.key(next.tier, next.node).parent != cache->tiers.pool(last.tier)[last.node].hash)) {
        return {i, last};
      }
      last = next;
    }
    return {seals.size(), last};
  }

  bool has_arrivals() const {
    const auto is_pending = [this](SequenceHash hash) {
      return std::ranges::any_of(std::array{Tier::host, Tier::disk}, [&](Tier tier) {
        const blockmgr::BlockPool& pool = cache->tiers.pool(tier);
        const blockmgr::NodeId node = pool.find(hash);
        return node != blockmgr::no_node && pool[node].pending;
      });
    };
    return (reads_ahead && !cache->read_ahead.idle()) ||
           std::any_of(chain.hashes.rbegin(), chain.hashes.rend(), is_pending);
  }

  std::shared_ptr<blockmgr::Cache> cache;
  Priority priority;
  std::uint64_t generation = 0;
  blockmgr::Chain chain;
  std::vector<LowerBlock> matched;
  std::shared_ptr<Load> load = std::make_shared<Load>();
  blockmgr::Trail trail = blockmgr::no_trail;
  /// Blocks whose use by this request has been counted.
  std::size_t offered = 0;
  /// A trail for each block of another group that has been offered, and where to find it.
  std::vector<blockmgr::Trail> other_trails;
  std::unordered_map<SequenceHash, std::size_t> other_positions;
  bool looked_up = false;
  bool reads_ahead = false;
};

OffloadSlot BlockManager::open_offload(Priority priority) {
  if (stats(Tier::device).capacity != 0) {
    throw std::logic_error("this manager owns the device's blocks: use open(), or set device_blocks to 0");
  }
  return OffloadSlot(std::make_unique<OffloadSlot::Impl>(cache_, priority));
}

OffloadSlot::OffloadSlot(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
OffloadSlot::OffloadSlot(OffloadSlot&& other) noexcept = default;
OffloadSlot& OffloadSlot::operator=(OffloadSlot&& other) noexcept = default;
OffloadSlot::~OffloadSlot() = default;

void OffloadSlot::append(std::span<const LocalHash> blocks) { impl_->chain.append(blocks); }

void OffloadSlot::append(std::span<const LocalHash> blocks, std::span<const Seal> seals) {
  if (blocks.size() != seals.size()) {
    throw std::invalid_argument(fmt::format("there are {} seals for {} blocks", seals.size(), blocks.size()));
  }
  blockmgr::Chain& chain = impl_->chain;
  chain.seals.resize(chain.size());
  chain.seals.insert(chain.seals.end(), seals.begin(), seals.end());
  chain.append(blocks);
}

std::size_t OffloadSlot::find(std::span<const Seal> seals) {
  blockmgr::Cache& cache = *impl_->cache;
  blockmgr::Chain& chain = impl_->chain;
  if (chain.size() > 0) throw std::invalid_argument("only a slot with an empty chain can find blocks by their seals");
  Lock lock = impl_->lock();
  if (const auto until = cache.fetcher.awaited_until()) {
    cache.tiers.changed.wait_until(
        lock, *until, [&] { return !cache.fetcher.awaited_until() || impl_->find_run(seals).first == seals.size(); });
  }
  const auto [count, last] = impl_->find_run(seals);
  const blockmgr::BlockPool& pool = cache.tiers.pool(last.tier);
  for (blockmgr::NodeId node = last.node; node != blockmgr::no_node; node = pool[node].parent) {
    chain.locals.push_back(pool[node].local);
  }
  lock.unlock();
  std::ranges::reverse(chain.locals);
  chain.hash_new_locals();
  chain.seals.assign(chain.size() - count, Seal{});
  chain.seals.insert(chain.seals.end(), seals.begin(), seals.begin() + static_cast<std::ptrdiff_t>(count));
  return count;
}

bool OffloadSlot::wait_for_arrivals(std::chrono::milliseconds timeout) {
  blockmgr::Cache& cache = *impl_->cache;
  const Time deadline = Clock::now() + timeout;
  Lock lock = impl_->lock();
  while (const auto until = cache.fetcher.awaited_until(hashes())) {
    if (Clock::now() >= deadline) return false;
    cache.tiers.changed.wait_until(lock, std::min(*until, deadline));
  }
  return cache.tiers.changed.wait_until(lock, deadline, [&] { return !impl_->has_arrivals(); });
}

bool OffloadSlot::fetching() const {
  const Lock lock = impl_->lock();
  return impl_->cache->fetcher.awaited_until(hashes()).has_value();
}

std::span<const SequenceHash> OffloadSlot::hashes() const { return impl_->chain.hashes; }

SequenceHash OffloadSlot::hash_of(GroupBlock block) const { return impl_->leaf_of(block).hash; }

std::vector<Tier> OffloadSlot::locate(std::size_t first, std::size_t end) const {
  std::vector<Tier> tiers;
  const Lock lock = impl_->lock();
  for (std::size_t i = first; i < std::min(end, hashes().size()); ++i) {
    const LowerBlock source = impl_->cache->find_below(hashes()[i], impl_->chain.seal(i));
    if (source.node == blockmgr::no_node) break;
    tiers.push_back(source.tier);
  }
  return tiers;
}

std::vector<std::optional<Tier>> OffloadSlot::locate(std::span<const GroupBlock> blocks) const {
  const auto leaves = impl_->leaves_of(blocks);
  std::vector<std::optional<Tier>> tiers;
  tiers.reserve(leaves.size());
  const Lock lock = impl_->lock();
  for (const blockmgr::Leaf& leaf : leaves) {
    const LowerBlock source = impl_->cache->find_below(leaf.hash);
    tiers.push_back(source.node == blockmgr::no_node ? std::nullopt : std::optional(source.tier));
  }
  return tiers;
}

CacheHit OffloadSlot::match(std::size_t first, std::size_t end, std::span<const GroupBlock> others) {
  blockmgr::Cache& cache = *impl_->cache;
  end = std::min(end, hashes().size());
  const auto leaves = impl_->leaves_of(others);
  const Lock lock = impl_->lock();
  impl_->unpin_matched();
  if (!std::exchange(impl_->looked_up, true)) cache.tiers.requested_blocks += end - std::min(end, first);
  CacheHit hit;
  const auto pin = [&](SequenceHash hash, Seal seal = {}) {
    const LowerBlock source = cache.find_below(hash, seal);
    if (source.node == blockmgr::no_node) return false;
    cache.tiers.pool(source.tier).pin(source.node);
    impl_->matched.push_back(source);
    ++(source.tier == Tier::host ? hit.host_blocks : hit.disk_blocks);
    return true;
  };
  for (std::size_t i = first; i < end; ++i) {
    if (!pin(hashes()[i], impl_->chain.seal(i))) return hit;
    hit.tokens += cache.block_size;
  }
  for (const blockmgr::Leaf& leaf : leaves) {
    if (!pin(leaf.hash)) break;
  }
  return hit;
}

void OffloadSlot::read_ahead(std::size_t end, std::span<const GroupBlock> others) {
  const auto leaves = impl_->leaves_of(others);
  const Lock lock = impl_->lock();
  impl_->stop_reading_ahead();
  impl_->reads_ahead = true;
  impl_->cache->read_ahead.add(impl_.get(), impl_->chain.run(0, std::min(end, hashes().size())), leaves,
                               impl_->priority);
}

HostLoan OffloadSlot::lend(std::span<const BlockId> device_blocks) {
  Lock lock = impl_->lock();
  const auto wanted = impl_->matched | std::views::take(device_blocks.size());
  if (std::ranges::count(wanted, Tier::disk, &LowerBlock::tier) > 0) {
    throw std::invalid_argument("only blocks in the host tier can be lent");
  }
  const std::vector<LowerBlock> sources = impl_->take_matched(lock, device_blocks);
  TierStats& counters = impl_->cache->tiers.counters(Tier::host);
  counters.hits += sources.size();
  counters.onboarded += sources.size();
  lock.unlock();
  const auto unpin = [cache = impl_->cache, sources](void*) {
    const Lock held(cache->tiers.mutex);
    for (const LowerBlock& source : sources) cache->tiers.pool(source.tier).unpin(source.node);
    cache->tiers.changed.notify_all();
  };
  HostLoan loan{.pins = std::shared_ptr<void>(nullptr, unpin)};
  for (const LowerBlock& source : sources) loan.blocks.push_back(source.block);
  return loan;
}

void OffloadSlot::load(std::span<const BlockId> device_blocks) {
  blockmgr::Cache& cache = *impl_->cache;
  Lock lock = impl_->lock();
  if (impl_->load->unfinished > 0) throw std::invalid_argument("the slot is still loading: wait() first");
  const std::vector<LowerBlock> sources = impl_->take_matched(lock, device_blocks);
  *impl_->load = {.unfinished = device_blocks.size(), .good = device_blocks.size()};
  const auto done = [load = impl_->load, &tiers = cache.tiers](const blockmgr::Job& job, std::size_t first) {
    const auto failed = std::ranges::find(job.copies, false, &blockmgr::Copy::arrived);
    const auto arrived = static_cast<std::size_t>(failed - job.copies.begin());
    if (failed != job.copies.end()) load->good = std::min(load->good, first + arrived);
    tiers.counters(job.from).hits += arrived;
    load->unfinished -= job.copies.size();
  };
  cache.onboard(sources, {}, device_blocks, done);
}

bool OffloadSlot::loading() const {
  const Lock lock = impl_->lock();
  return impl_->load->unfinished > 0;
}

std::size_t OffloadSlot::wait() {
  Lock lock = impl_->lock();
  impl_->cache->tiers.changed.wait(lock, [&] { return impl_->load->unfinished == 0; });
  return impl_->load->good;
}

void OffloadSlot::store(std::size_t first, std::span<const BlockId> device_blocks) {
  blockmgr::Cache& cache = *impl_->cache;
  cache.check_device_blocks(device_blocks);
  if (first > hashes().size() || device_blocks.size() > hashes().size() - first) {
    throw std::invalid_argument(fmt::format("cannot store {} blocks from block {}: the slot's chain has {}",
                                            device_blocks.size(), first, hashes().size()));
  }
  const std::size_t end = first + device_blocks.size();
  const Lock lock = impl_->lock();
  impl_->stop_reading_ahead();
  if (impl_->generation != cache.tiers.generation()) return;
  const std::size_t counted = impl_->offered - std::min(impl_->offered, first);
  cache.offloader.offer({impl_->chain.run(first, end), device_blocks, impl_->priority, counted}, impl_->trail);
  impl_->offered = std::max(impl_->offered, end);
}

void OffloadSlot::store(std::span<const GroupBlock> blocks, std::span<const BlockId> device_blocks) {
  blockmgr::Cache& cache = *impl_->cache;
  cache.check_device_blocks(device_blocks);
  if (blocks.size() != device_blocks.size()) {
    throw std::invalid_argument(
        fmt::format("cannot store {} blocks from {} device blocks", blocks.size(), device_blocks.size()));
  }
  const auto leaves = impl_->leaves_of(blocks);
  const Lock lock = impl_->lock();
  if (impl_->generation != cache.tiers.generation()) return;
  cache.offloader.pause();
  for (std::size_t i = 0; i < leaves.size(); ++i) {
    const blockmgr::Leaf& leaf = leaves[i];
    const auto [entry, is_new] = impl_->other_positions.emplace(leaf.hash, impl_->other_trails.size());
    if (is_new) impl_->other_trails.push_back(blockmgr::no_trail);
    const blockmgr::Run run{hashes()[leaf.parent], {&leaf.local, 1}, {&leaf.hash, 1}};
    cache.offloader.offer({run, device_blocks.subspan(i, 1), impl_->priority, is_new ? 0U : 1U},
                          impl_->other_trails[entry->second]);
  }
  cache.offloader.resume();
}

void OffloadSlot::release() { impl_->release(); }

}  // namespace kvatlas
