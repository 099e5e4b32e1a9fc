#include <kvatlas/blockmgr/block.hpp>

#include "cache.hpp"

namespace kvatlas {

using blockmgr::Lock;

MutableBlock::MutableBlock(std::shared_ptr<blockmgr::Cache> cache, Tier tier, BlockId id, std::uint64_t generation)
    : cache_(std::move(cache)), tier_(tier), id_(id), generation_(generation) {}

MutableBlock& MutableBlock::operator=(MutableBlock&& other) noexcept {
  MutableBlock taken(std::move(other));
  std::swap(cache_, taken.cache_);
  std::swap(tier_, taken.tier_);
  std::swap(id_, taken.id_);
  std::swap(generation_, taken.generation_);
  return *this;
}

MutableBlock::~MutableBlock() {
  if (!cache_) return;
  const Lock lock(cache_->tiers.mutex);
  cache_->tiers.pool(tier_).give_back(id_);
  cache_->tiers.changed.notify_all();
}

Block::Block(std::shared_ptr<blockmgr::Cache> cache, Tier tier, blockmgr::NodeId node)
    : cache_(std::move(cache)), tier_(tier), node_(node) {
  blockmgr::BlockPool& pool = cache_->tiers.pool(tier);
  pool.pin(node);
  id_ = pool[node].block;
  hash_ = pool[node].hash;
}

Block::Block(const Block& other)
    : cache_(other.cache_), tier_(other.tier_), node_(other.node_), id_(other.id_), hash_(other.hash_) {
  if (!cache_) return;
  const Lock lock(cache_->tiers.mutex);
  cache_->tiers.pool(tier_).pin(node_);
}

Block& Block::operator=(Block other) noexcept {
  std::swap(cache_, other.cache_);
  std::swap(tier_, other.tier_);
  std::swap(node_, other.node_);
  id_ = other.id_;
  hash_ = other.hash_;
  return *this;
}

Block::~Block() {
  if (!cache_) return;
  const Lock lock(cache_->tiers.mutex);
  cache_->tiers.pool(tier_).unpin(node_);
  cache_->tiers.changed.notify_all();
}

}  // namespace kvatlas
