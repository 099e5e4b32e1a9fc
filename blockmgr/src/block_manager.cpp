#include <kvatlas/blockmgr/block_manager.hpp>

#include "cache.hpp"
#include "events/block_hashing.hpp"
#include "transport/publisher_access.hpp"

#include <fmt/core.h>

namespace kvatlas {
namespace {

using blockmgr::BlockPool;
using blockmgr::Capacities;
using blockmgr::Lock;
using blockmgr::no_node;
using blockmgr::NodeId;

Capacities checked_capacities(const BlockManagerOptions& options) {
  check_block_size(options.block_size);
  Capacities capacities{options.device_blocks, options.simulated_host_blocks, options.simulated_disk_blocks};
  if (const auto& storage = options.storage) {
    if (options.simulated_host_blocks != 0 || options.simulated_disk_blocks != 0) {
      throw std::invalid_argument("a block manager has either a storage or simulated tiers, not both");
    }
    if (options.device_blocks > storage->capacity(Tier::device)) {
      throw std::invalid_argument(fmt::format("device_blocks is {}, but the storage's device memory holds {}",
                                              options.device_blocks, storage->capacity(Tier::device)));
    }
    capacities = {options.device_blocks, storage->capacity(Tier::host), storage->capacity(Tier::disk)};
  }
  if (capacities == Capacities{}) throw std::invalid_argument("a block manager needs blocks: set device_blocks");
  if (std::ranges::max(capacities) > max_tier_blocks) {
    throw std::invalid_argument(fmt::format("a tier of {} blocks is above the limit of {}: use larger blocks",
                                            std::ranges::max(capacities), max_tier_blocks));
  }
  return capacities;
}

std::unique_ptr<Publisher> make_publisher(const BlockManagerOptions& options, const Capacities& capacities) {
  if (options.events != nullptr) return nullptr;
  PublisherOptions publisher = options.publisher ? *options.publisher : PublisherOptions::from_environment();
  if (publisher.nats.url.empty()) return nullptr;
  if (publisher.source.model.empty()) publisher.source.model = "default";
  if (publisher.source.worker.empty()) publisher.source.worker = PublisherOptions::from_environment().source.worker;
  publisher.info.block_size = options.block_size;
  std::ranges::copy(capacities, publisher.info.capacity_blocks.begin());
  return std::make_unique<Publisher>(publisher);
}

}  // namespace

BlockManager::BlockManager(const BlockManagerOptions& options) {
  const Capacities capacities = checked_capacities(options);
  publisher_ = make_publisher(options, capacities);
  EventSink* const events = publisher_ ? publisher_.get() : options.events;
  cache_ = std::make_shared<blockmgr::Cache>(options, capacities, events);
  if (!options.storage) return;
  const std::vector<SavedBlock> saved = options.storage->saved();
  Lock lock(cache_->tiers.mutex);
  cache_->tiers.restore(saved);
  lock.unlock();
  if (auto* const publisher = dynamic_cast<Publisher*>(events)) take_orders_from(*publisher);
}

void BlockManager::take_orders_from(Publisher& publisher) {
  if (!cache_->tiers.has_peers()) return;
  PublisherAccess::take_orders(publisher, peer_info(), std::bind_front(&BlockManager::fetch, this));
  orders_from_ = &publisher;
}

PeerInfo BlockManager::peer_info() const { return cache_->peer_info; }

void BlockManager::fetch(FetchOrder order, std::function<void(const FetchResult&)> done) {
  const Lock lock(cache_->tiers.mutex);
  cache_->fetcher.start(std::move(order), std::move(done));
}

PeerStats BlockManager::peer_stats() const {
  const Lock lock(cache_->tiers.mutex);
  return cache_->tiers.peer_stats;
}

BlockManager::~BlockManager() {
  if (orders_from_ != nullptr) PublisherAccess::take_orders(*orders_from_, {}, nullptr);
  Lock lock(cache_->tiers.mutex);
  cache_->close(lock);
}

void BlockManager::reclaim(std::span<const BlockId> device_blocks) {
  cache_->check_device_blocks(device_blocks);
  Lock lock(cache_->tiers.mutex);
  cache_->offloader.reclaim(lock, device_blocks, blockmgr::engine_patience);
}

ReadStats BlockManager::read_stats(Tier tier) const {
  const Lock lock(cache_->tiers.mutex);
  return cache_->courier.read_stats(tier);
}

void BlockManager::measure_disk(std::size_t blocks) {
  const Lock lock(cache_->tiers.mutex);
  cache_->measure_disk(blocks);
}

CacheHit BlockManager::lookup(std::span<const LocalHash> chain) const {
  const Lock lock(cache_->tiers.mutex);
  const BlockPool& device = cache_->tiers.pool(Tier::device);
  CacheHit match;
  std::optional<SequenceHash> hash;
  for (const LocalHash local : chain) {
    hash = sequence_hash(hash, local);
    if (device.find_held(*hash) != no_node) {
      ++match.device_blocks;
    } else if (const blockmgr::LowerBlock source = cache_->find_below(*hash); source.node != no_node) {
      ++(source.tier == Tier::host ? match.host_blocks : match.disk_blocks);
    } else {
      break;
    }
    match.tokens += block_size();
  }
  return match;
}

std::optional<std::vector<MutableBlock>> BlockManager::allocate(Tier tier, std::size_t count,
                                                                std::chrono::milliseconds timeout) {
  if (tier != Tier::device && tier != Tier::host) {
    throw std::invalid_argument("only device and host blocks can be allocated: the disk fills by offloading");
  }
  blockmgr::TierPools& tiers = cache_->tiers;
  const BlockPool& pool = tiers.pool(tier);
  if (count > pool.capacity()) return std::nullopt;
  std::vector<BlockId> ids;
  std::uint64_t generation = 0;
  {
    Lock lock(tiers.mutex);
    const auto has_room = [&] { return pool.available() >= count; };
    if (!has_room() && (timeout.count() <= 0 || !tiers.changed.wait_for(lock, timeout, has_room))) return std::nullopt;
    if (tier == Tier::device) {
      cache_->take_device_blocks(lock, count, ids);
    } else {
      tiers.take(tier, count, ids);
    }
    generation = tiers.generation();
  }
  std::vector<MutableBlock> blocks;
  blocks.reserve(count);
  for (const BlockId id : ids) blocks.push_back(MutableBlock(cache_, tier, id, generation));
  return blocks;
}

Block BlockManager::register_block(MutableBlock block, const Block* parent, LocalHash local, Priority priority) {
  if (block.cache_ != cache_) throw std::invalid_argument("the block was moved from, or belongs to another manager");
  if (parent != nullptr && (parent->cache_ != cache_ || parent->tier_ != block.tier_)) {
    throw std::invalid_argument("a block's parent must be in the same tier of the same manager");
  }
  const std::optional<SequenceHash> parent_hash = parent != nullptr ? std::optional(parent->hash_) : std::nullopt;
  const SequenceHash hash = sequence_hash(parent_hash, local);
  const NodeId parent_node = parent != nullptr ? parent->node_ : no_node;
  BlockPool& pool = cache_->tiers.pool(block.tier_);

  const Lock lock(cache_->tiers.mutex);
  block.cache_.reset();
  pool.pin(parent_node);
  // What was begun before a reset may come from other weights.
  const NodeId node = block.generation_ == cache_->tiers.generation() ? pool.extend(parent_node, hash, local, priority)
                                                                      : pool.extend_detached(parent_node, hash, local);
  cache_->tiers.fill(block.tier_, node, block.id_, {});
  cache_->tiers.flush();
  Block registered(cache_, block.tier_, node);
  pool.unpin(node);
  if (!pool[node].detached) {
    const std::span<const BlockId> on_device(&registered.id_, block.tier_ == Tier::device ? 1 : 0);
    blockmgr::Trail trail = blockmgr::no_trail;
    cache_->offloader.offer({{parent_hash, {&local, 1}, {&hash, 1}}, on_device, priority}, trail);
    cache_->offloader.release(trail);
  }
  cache_->tiers.changed.notify_all();
  return registered;
}

std::vector<Block> BlockManager::match(std::span<const LocalHash> chain, Tier tier) {
  const std::vector<SequenceHash> hashes = sequence_hashes(chain);
  std::vector<Block> blocks;
  blocks.reserve(hashes.size());
  const Lock lock(cache_->tiers.mutex);
  const BlockPool& pool = cache_->tiers.pool(tier);
  NodeId node = no_node;
  for (const SequenceHash hash : hashes) {
    node = pool.find_child(node, hash);
    if (node == no_node || !pool[node].held()) break;
    blocks.push_back(Block(cache_, tier, node));
  }
  cache_->tiers.requested_blocks += hashes.size();
  cache_->tiers.counters(tier).hits += blocks.size();
  return blocks;
}

void BlockManager::reset() {
  Lock lock(cache_->tiers.mutex);
  cache_->reset(lock);
}

bool BlockManager::drain(std::chrono::milliseconds timeout) {
  Lock lock(cache_->tiers.mutex);
  return cache_->drain(lock, timeout);
}

std::uint32_t BlockManager::block_size() const { return cache_->block_size; }

TierStats BlockManager::stats(Tier tier) const {
  const Lock lock(cache_->tiers.mutex);
  return cache_->tiers.stats(tier);
}

Publisher* BlockManager::publisher() const { return publisher_.get(); }

}  // namespace kvatlas
