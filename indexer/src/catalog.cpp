#include "indexer/catalog.hpp"

#include <fmt/core.h>
#include <kvatlas/events/hashing.hpp>

#include <algorithm>

#if defined(__GLIBC__)
#include <malloc.h>
#endif

namespace kvatlas {
namespace {

// The C library keeps freed memory unless it is asked to return it.
void return_free_memory() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

SourceId id_of(const Overlap& overlap) { return overlap.source->id(); }

}  // namespace

void Pool::collect(std::vector<Match>& matches, std::uint32_t block_size, std::vector<Overlap>& overlaps) const {
  if (!std::ranges::is_sorted(matches, {}, &Match::source)) std::ranges::sort(matches, {}, &Match::source);
  overlaps.reserve(overlaps.size() + matches.size());
  auto source = sources_.begin();
  for (const Match& match : matches) {
    if (source != sources_.end() && (*source)->id() < match.source) {
      source = std::ranges::lower_bound(source, sources_.end(), match.source, {}, &CatalogSource::id);
    }
    if (source == sources_.end() || (*source)->id() != match.source) continue;  // it is newer than this pool
    const CatalogSource& found = **source++;
    const std::uint32_t own_size = found.block_size();
    if (own_size != 0 && (block_size == 0 || block_size == own_size)) {
      overlaps.push_back({&found, own_size, match.device, match.host, match.disk});
    }
  }
}

void Pool::match_in_all(std::span<const LocalHash> hashes, std::vector<Match>& matches) const {
  indexes_.front().match(hashes, matches);
  thread_local std::vector<Match> more;
  for (const Index& index : std::span(indexes_).subspan(1)) {
    index.match(hashes, more);
    matches.insert(matches.end(), more.begin(), more.end());
  }
}

std::size_t Pool::memory_bytes() const {
  std::size_t bytes = 0;
  for (const Index& index : indexes_) bytes += index.memory_bytes();
  return bytes;
}

std::vector<Overlap> Pool::match(std::span<const Token> tokens, HashSeed seed) const {
  thread_local std::vector<Match> matches;
  std::vector<Overlap> overlaps;
  for (const std::uint32_t block_size : block_sizes_) {
    if (indexes_.size() == 1) {
      indexes_.front().match(tokens, block_size, seed, matches);
    } else {
      match_in_all(local_hashes(tokens, block_size, seed), matches);
    }
    collect(matches, block_size, overlaps);
  }
  if (block_sizes_.size() > 1) std::ranges::sort(overlaps, {}, id_of);
  if (lookahead_block_size_ != 0) match_with_lookahead(tokens, seed, overlaps);
  return overlaps;
}

// With EAGLE a block's KV depends on the token after it, so Dynamo hashes that token with the block. Its events do not
// say so, but they need not: a worker's hashes match the prompt in one of the two forms only.
void Pool::match_with_lookahead(std::span<const Token> tokens, HashSeed seed, std::vector<Overlap>& overlaps) const {
  const std::size_t size = lookahead_block_size_;
  const std::size_t blocks = tokens.empty() ? 0 : (tokens.size() - 1) / size;
  std::vector<LocalHash> hashes;
  std::vector<Match> matches;
  // Hash further only while some source holds all so far, so that a pool without EAGLE pays for one block.
  for (bool more = blocks > 0; more;) {
    const std::size_t end = std::min(blocks, 4 * hashes.size() + 1);
    while (hashes.size() < end) hashes.push_back(local_hash(tokens.subspan(hashes.size() * size, size + 1), seed));
    match_in_all(hashes, matches);
    more = end < blocks && std::ranges::count(matches, end, &Match::disk) > 0;
  }
  if (matches.empty()) return;
  collect(matches, lookahead_block_size_, overlaps);
  std::ranges::stable_sort(overlaps, {}, id_of);
  overlaps.erase(std::ranges::unique(overlaps, {}, id_of).begin(), overlaps.end());
}

std::vector<Overlap> Pool::match(std::span<const LocalHash> hashes) const {
  thread_local std::vector<Match> matches;
  std::vector<Overlap> overlaps;
  match_in_all(hashes, matches);
  collect(matches, 0, overlaps);
  return overlaps;
}

void Catalog::publish_pool(const PoolKey& key, Pool pool) {
  pool.block_sizes_.clear();
  pool.lookahead_block_size_ = 0;
  pool.needs_resume_points_ = false;
  for (const auto& source : pool.sources_) {
    pool.needs_resume_points_ |= source->needs_resume_points_;
    const std::uint32_t size = source->block_size();
    if (size != 0 && std::ranges::count(pool.block_sizes_, size) == 0) pool.block_sizes_.push_back(size);
    if (size != 0 && source->feed() == FeedKind::dynamo) pool.lookahead_block_size_ = size;
  }
  if (pool.sources_.empty()) {
    pools_.erase(key);
  } else {
    pools_[key] = std::make_shared<const Pool>(std::move(pool));
  }
  ++version_;
}

std::shared_ptr<CatalogSource> Catalog::open(const SourceKey& key, FeedKind feed, bool count_copies) {
  validate(key);
  const PoolKey pool_key{key.model, key.routing_group};
  std::unique_lock guard(mutex_);
  for (auto old = sources_.find(key); old != sources_.end(); old = sources_.find(key)) {
    const auto replaced = old->second;
    guard.unlock();
    close(*replaced);
    guard.lock();
  }
  if (sources_.size() >= limits_.max_sources) {
    throw CatalogFull(fmt::format("the limit of {} workers and ranks is reached", limits_.max_sources));
  }
  const auto existing = pools_.find(pool_key);
  if (existing == pools_.end() && pools_.size() >= limits_.max_models) {
    throw CatalogFull(fmt::format("the limit of {} models and routing groups is reached", limits_.max_models));
  }
  Pool pool = existing == pools_.end() ? Pool() : *existing->second;
  const SourceId id{next_id_++};
  std::vector<std::size_t> sizes(pool.indexes_.size() + 1);
  for (const auto& other : pool.sources_) ++sizes[other->shard_];
  const auto has_room = [](std::size_t size) { return size < Pool::max_sources_in_an_index; };
  const auto shard = static_cast<std::size_t>(std::ranges::find_if(sizes, has_room) - sizes.begin());
  if (shard == pool.indexes_.size()) pool.indexes_.emplace_back();
  auto blocks = pool.indexes_[shard].add_source(id, {count_copies, limits_.max_orphan_blocks});
  const std::shared_ptr<CatalogSource> source(new CatalogSource(*this, id, key, feed, count_copies, std::move(blocks)));
  source->shard_ = shard;
  pool.sources_.push_back(source);
  sources_.emplace(key, source);
  publish_pool(pool_key, std::move(pool));
  return source;
}

void Catalog::close(CatalogSource& source) {
  std::shared_ptr<CatalogSource> kept;
  {
    const std::lock_guard guard(mutex_);
    if (source.closed_.exchange(true)) return;
    kept = std::move(sources_.extract(source.key()).mapped());
    const PoolKey pool_key{source.key().model, source.key().routing_group};
    Pool pool = *pools_.at(pool_key);
    std::erase(pool.sources_, kept);
    publish_pool(pool_key, std::move(pool));
  }
  constexpr std::uint64_t blocks_worth_returning = 16384;
  const auto held = source.counts().blocks;
  {
    const std::lock_guard write_guard(source.write_mutex_);
    source.blocks_.reset();
  }
  if (held[0] + held[1] + held[2] >= blocks_worth_returning) return_free_memory();
}

void Catalog::describe_again(const SourceKey& key) {
  const std::lock_guard guard(mutex_);
  const auto found = pools_.find({key.model, key.routing_group});
  if (found != pools_.end()) publish_pool(PoolKey(found->first), *found->second);
}

std::shared_ptr<CatalogSource> Catalog::find(const SourceKey& key) const {
  const std::lock_guard guard(mutex_);
  const auto found = sources_.find(key);
  return found == sources_.end() ? nullptr : found->second;
}

std::shared_ptr<const Pool> Catalog::pool(std::string_view model, std::string_view routing_group) const {
  const PoolKey key{model, routing_group};
  const std::lock_guard guard(mutex_);
  const auto found = pools_.find(key);
  return found == pools_.end() ? nullptr : found->second;
}

std::vector<std::shared_ptr<CatalogSource>> Catalog::sources() const {
  const std::lock_guard guard(mutex_);
  std::vector<std::shared_ptr<CatalogSource>> all;
  all.reserve(sources_.size());
  for (const auto& [key, source] : sources_) all.push_back(source);
  return all;
}

std::vector<std::shared_ptr<const Pool>> Catalog::pools() const {
  const std::lock_guard guard(mutex_);
  std::vector<std::shared_ptr<const Pool>> all;
  all.reserve(pools_.size());
  for (const auto& [key, pool] : pools_) all.push_back(pool);
  return all;
}

std::size_t Catalog::memory_bytes() const {
  std::size_t bytes = 0;
  for (const auto& pool : pools()) bytes += pool->memory_bytes();
  return bytes;
}

bool Catalog::has_room() const { return memory_bytes() < limits_.max_index_bytes / 2; }

void Catalog::wrote(std::size_t blocks) {
  // Often enough that the limit is passed by only a few percent, even by blocks that each start a run.
  const std::size_t check_after = std::min<std::size_t>(limits_.max_index_bytes >> 13, 1 << 20);
  if (unchecked_blocks_.fetch_add(blocks, std::memory_order_relaxed) + blocks < check_after) return;
  unchecked_blocks_ = 0;
  trim();
}

void Catalog::trim() {
  const std::lock_guard guard(trim_mutex_);
  std::size_t bytes = memory_bytes();
  if (bytes <= limits_.max_index_bytes) return;
  // The largest pool gives way, so that a flood in one model spares the others. It goes well below the limit,
  // because each round reads a whole pool.
  const std::size_t target = limits_.max_index_bytes / 8 * 7;
  constexpr int max_rounds = 64;
  const std::vector<std::shared_ptr<const Pool>> all = pools();
  for (int round = 0; round < max_rounds && bytes > target && !all.empty(); ++round) {
    const Pool& largest = **std::ranges::max_element(all, {}, &Pool::memory_bytes);
    const double excess = static_cast<double>(bytes - target) / static_cast<double>(largest.memory_bytes());
    for (Index index : largest.indexes_) index.forget_coldest(std::clamp(excess, 0.05, 0.5));
    bytes = memory_bytes();
  }
  for (const auto& source : sources()) source->write([](Index::Source&) {});  // brings its counts up to date
  return_free_memory();
}

}  // namespace kvatlas
