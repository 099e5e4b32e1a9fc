#include <kvatlas/blockmgr/offload_slot.hpp>

#include "cache.hpp"

#include <fmt/core.h>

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
    cache->offloader.release(trail);
    cache->tiers.changed.notify_all();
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
  bool looked_up = false;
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

std::span<const SequenceHash> OffloadSlot::hashes() const { return impl_->chain.hashes; }

CacheHit OffloadSlot::match(std::size_t first, std::size_t end) {
  blockmgr::Cache& cache = *impl_->cache;
  end = std::min(end, hashes().size());
  const Lock lock = impl_->lock();
  impl_->unpin_matched();
  if (!std::exchange(impl_->looked_up, true)) cache.tiers.requested_blocks += end - std::min(end, first);
  CacheHit hit;
  for (std::size_t i = first; i < end; ++i) {
    const LowerBlock source = cache.find_below(impl_->chain.hashes[i]);
    if (source.node == blockmgr::no_node) break;
    cache.tiers.pool(source.tier).pin(source.node);
    impl_->matched.push_back(source);
    ++(source.tier == Tier::host ? hit.host_blocks : hit.disk_blocks);
    hit.tokens += cache.block_size;
  }
  return hit;
}

void OffloadSlot::load(std::span<const BlockId> device_blocks) {
  blockmgr::Cache& cache = *impl_->cache;
  cache.check_device_blocks(device_blocks);
  if (device_blocks.size() > impl_->matched.size()) {
    throw std::invalid_argument(
        fmt::format("cannot load {} blocks: {} were matched", device_blocks.size(), impl_->matched.size()));
  }
  Lock lock = impl_->lock();
  if (impl_->load->unfinished > 0) throw std::invalid_argument("the slot is still loading: wait() first");
  cache.offloader.reclaim(lock, device_blocks);
  impl_->unpin_matched(device_blocks.size());
  *impl_->load = {.unfinished = device_blocks.size(), .good = device_blocks.size()};
  const auto done = [load = impl_->load, &tiers = cache.tiers](const blockmgr::Job& job, std::size_t first) {
    const auto failed = std::ranges::find(job.copies, false, &blockmgr::Copy::arrived);
    const auto arrived = static_cast<std::size_t>(failed - job.copies.begin());
    if (failed != job.copies.end()) load->good = std::min(load->good, first + arrived);
    tiers.counters(job.from).hits += arrived;
    load->unfinished -= job.copies.size();
  };
  cache.onboard(std::exchange(impl_->matched, {}), {}, device_blocks, done);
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
  if (impl_->generation != cache.tiers.generation()) return;
  const std::size_t counted = impl_->offered - std::min(impl_->offered, first);
  cache.offloader.offer({impl_->chain.run(first, end), device_blocks, impl_->priority, counted}, impl_->trail);
  impl_->offered = std::max(impl_->offered, end);
}

void OffloadSlot::release() { impl_->release(); }

}  // namespace kvatlas
