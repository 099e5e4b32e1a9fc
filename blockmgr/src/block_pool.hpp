// The blocks of one tier: a list of the free ones, and a prefix tree with a node for each registered one. It does no
// I/O, emits no events and is not thread-safe.
//
// Invariants:
// 1. A node's parent is in the pool. A node without a block is called hollow: its bytes are being copied in, or were
//    lost. A hollow node exists only while it is pinned or has children.
// 2. A pinned node pins its parent. So one pin protects a whole prefix, and every unpinned block can be evicted, leaves
//    first.
// 3. The eviction heap holds only unpinned leaves. It has about one entry for each chain, and most evictions do not
//    touch it.
// 4. A detached node is one that find() no longer returns. It is freed with its last pin, and its children are
//    detached too.
#pragma once

#include "node_table.hpp"

#include <map>
#include <span>

namespace kvatlas::blockmgr {

inline constexpr BlockId no_block{~std::uint32_t{0}};

/// How far ahead a walk along a chain prefetches.
inline constexpr std::size_t prefetch_blocks = 8;

struct Node {
  SequenceHash hash{};
  LocalHash local{};
  std::uint64_t released_tick = 0;
  NodeId parent = no_node;
  BlockId block = no_block;
  /// One for each holder, and one for each child that is pinned.
  std::uint32_t pins = 0;
  std::uint32_t children = 0;
  std::uint32_t heap_position = 0;
  Priority priority = 0;
  /// A copy into this node is queued or under way. Whoever set this holds a pin.
  bool pending = false;
  bool detached = false;

  bool held() const { return block != no_block; }
};

class BlockPool {
 public:
  explicit BlockPool(std::uint32_t capacity);

  std::size_t capacity() const { return capacity_; }
  std::size_t free() const { return free_.size(); }
  std::size_t cached() const { return cached_; }
  std::size_t available() const { return free_.size() + evictable_; }

  Node& operator[](NodeId id) { return nodes_[static_cast<std::size_t>(id)]; }
  const Node& operator[](NodeId id) const { return nodes_[static_cast<std::size_t>(id)]; }

  NodeId find(SequenceHash hash) const {
    return table_.find(hash, [&](NodeId id) { return (*this)[id].hash == hash; });
  }
  /// The node, if it is there and has its bytes.
  NodeId find_held(SequenceHash hash) const {
    const NodeId id = find(hash);
    return id != no_node && (*this)[id].held() ? id : no_node;
  }
  /// The node, if it is there and follows `parent`.
  NodeId find_child(NodeId parent, SequenceHash hash) const {
    const NodeId id = find(hash);
    return id != no_node && (*this)[id].parent == parent ? id : no_node;
  }
  void prefetch_ahead(std::span<const SequenceHash> chain, std::size_t position) const {
    if (position + prefetch_blocks < chain.size()) table_.prefetch(chain[position + prefetch_blocks]);
  }

  /// Up to `count` nodes that have their bytes. Each call goes on where the last one stopped.
  std::vector<NodeId> sample(std::size_t count);

  /// Both accept no_node.
  void pin(NodeId id);
  void unpin(NodeId id);

  /// Moves the caller's pin from a node's parent to the node.
  void descend(NodeId child, Priority priority);
  /// Moves the caller's pin from `parent` to this child of it, which is made, hollow, if it is not there.
  NodeId extend(NodeId parent, SequenceHash hash, LocalHash local, Priority priority);
  /// As extend(), but the child is always a new, detached node.
  NodeId extend_detached(NodeId parent, SequenceHash hash, LocalHash local) {
    return add(parent, hash, local, 0, true);
  }

  /// Gives a pinned, hollow node its block.
  void fill(NodeId id, BlockId block) {
    (*this)[id].block = block;
    if (!(*this)[id].detached) ++cached_;
  }
  /// Makes a pinned node hollow. Its block becomes free once the node is unpinned, since holders may still read it.
  void hollow(NodeId id);

  /// Appends `count` blocks, at most available(), to `out`. Returns the names of those that it evicted, which are
  /// valid until the next call.
  std::span<const BlockName> take(std::size_t count, std::vector<BlockId>& out);
  /// Takes the given blocks, which must be free.
  void take_exactly(std::span<const BlockId> blocks);
  /// Takes every free block from `lowest` on, and appends it to `out`.
  void take_free_from(BlockId lowest, std::vector<BlockId>& out);
  void give_back(BlockId block) { free_.push_back(block); }

  /// Frees every unpinned node and detaches the others.
  void clear();

 private:
  NodeId add(NodeId parent, SequenceHash hash, LocalHash local, Priority priority, bool detached);
  void activate(Node& node);
  /// Forgets a childless node that is not in the table. The caller must free or reuse its block.
  void recycle(NodeId id);
  void evict(std::size_t count, std::vector<BlockId>& out);
  void free_lost_blocks(NodeId id);

  bool evicts_before(NodeId a, NodeId b) const;
  void heap_push(NodeId id);
  void heap_remove(std::size_t position);
  void heap_settle(std::size_t position, NodeId id);

  std::size_t capacity_;
  std::size_t cached_ = 0;
  std::size_t evictable_ = 0;
  std::uint64_t tick_ = 0;
  std::size_t next_sample_ = 0;
  std::vector<BlockId> free_;
  std::vector<Node> nodes_;
  std::vector<NodeId> spare_nodes_;
  NodeTable table_;
  std::vector<NodeId> heap_;
  std::multimap<NodeId, BlockId> lost_blocks_;
  std::vector<BlockName> evicted_;
};

}  // namespace kvatlas::blockmgr
