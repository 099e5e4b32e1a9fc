// The device blocks of one request. First comes a registered prefix, which is shared and is pinned through its last
// node. The blocks after it belong to this request alone. One thread at a time may use it.
#pragma once

#include "cache.hpp"

namespace kvatlas::blockmgr {

/// Each method takes TierPools::mutex if it needs it.
class RequestBlocks {
 public:
  RequestBlocks(std::shared_ptr<Cache> cache, Priority priority) : cache_(std::move(cache)), priority_(priority) {}
  ~RequestBlocks() { release(); }
  RequestBlocks(const RequestBlocks&) = delete;
  RequestBlocks& operator=(const RequestBlocks&) = delete;

  std::uint32_t block_size() const { return cache_->block_size; }
  bool has_peers() const { return cache_->tiers.has_peers(); }
  std::span<const BlockId> ids() const { return loading_.empty() ? ids_ : std::span<const BlockId>(); }

  /// Matches at most the first `limit` blocks. If some are on their way from a peer, that is put off until they come.
  CacheHit match(const Chain& chain, std::size_t limit);
  bool fetching(const Chain& chain) const;
  CacheHit wait(const Chain& chain);
  /// False if something is still loading after the time, which may be 0.
  bool wait_for(const Chain& chain, std::chrono::milliseconds timeout);
  bool allocate(std::size_t blocks);
  /// Registers the first `blocks` blocks.
  void commit(const Chain& chain, std::size_t blocks);
  void release();

 private:
  /// A matched block that was not on the device, or that follows such a one.
  struct Awaited {
    NodeId node;
    Tier from;
  };

  void match_now(Lock& lock, const Chain& chain, std::size_t limit);
  /// Makes a match that was put off. False if its blocks are still awaited at `deadline`.
  bool await_peers(Lock& lock, const Chain& chain, Time deadline);
  bool any_on_its_way() const;
  /// Takes the blocks that arrived, and counts the hit.
  void settle(const Chain& chain);
  void offer(const Chain& chain, std::size_t first);
  CacheHit hit(std::size_t awaited) const;

  std::shared_ptr<Cache> cache_;
  Priority priority_;
  std::vector<BlockId> ids_;
  std::size_t registered_ = 0;
  NodeId tail_ = no_node;
  Trail trail_ = no_trail;
  std::vector<Awaited> loading_;
  /// The limit of a match that has been put off.
  std::optional<std::size_t> put_off_;
  CacheHit match_;
  /// TierPools::generation() when the first block was taken.
  std::uint64_t generation_ = 0;
  /// Blocks that were offered before, so that coming back from a preemption is not a second use.
  std::size_t offered_ = 0;
};

}  // namespace kvatlas::blockmgr
