#include "block_pool.hpp"

#include <algorithm>
#include <tuple>

namespace kvatlas::blockmgr {

BlockPool::BlockPool(std::uint32_t capacity) : capacity_(capacity) {
  free_.reserve(capacity);
  for (std::uint32_t id = capacity; id-- > 0;) free_.push_back(BlockId{id});
}

void BlockPool::activate(Node& node) {
  if (node.held()) --evictable_;
  if (node.children == 0) heap_remove(node.heap_position);
}

std::vector<NodeId> BlockPool::sample(std::size_t count) {
  std::vector<NodeId> found;
  for (std::size_t left = nodes_.size(); left > 0 && found.size() < count; --left) {
    const std::size_t position = next_sample_++ % nodes_.size();
    if (nodes_[position].held() && !nodes_[position].detached) found.push_back(static_cast<NodeId>(position));
  }
  return found;
}

void BlockPool::pin(NodeId id) {
  for (; id != no_node && (*this)[id].pins++ == 0; id = (*this)[id].parent) activate((*this)[id]);
}

void BlockPool::unpin(NodeId id) {
  const std::uint64_t tick = ++tick_;
  while (id != no_node && --(*this)[id].pins == 0) {
    Node& node = (*this)[id];
    if (!lost_blocks_.empty()) free_lost_blocks(id);
    node.released_tick = tick;
    if (node.detached) {
      if (node.held()) give_back(node.block);
      recycle(id);
    } else if (node.held()) {
      ++evictable_;
      if (node.children == 0) heap_push(id);
    } else if (node.children == 0) {
      table_.erase(node.hash, id);
      recycle(id);
    }
    id = node.parent;
  }
}

void BlockPool::descend(NodeId child, Priority priority) {
  Node& node = (*this)[child];
  node.priority = std::max(node.priority, priority);
  if (node.pins++ == 0) {
    activate(node);
  } else if (node.parent != no_node) {
    --(*this)[node.parent].pins;
  }
}

NodeId BlockPool::extend(NodeId parent, SequenceHash hash, LocalHash local, Priority priority) {
  const NodeId id = find(hash);
  if (id != no_node && (*this)[id].parent == parent) {
    descend(id, priority);
    return id;
  }
  // An equal hash at another place in the tree is a collision. The newcomer stays private.
  return add(parent, hash, local, priority, id != no_node || (parent != no_node && (*this)[parent].detached));
}

NodeId BlockPool::add(NodeId parent, SequenceHash hash, LocalHash local, Priority priority, bool detached) {
  auto id = static_cast<NodeId>(nodes_.size());
  if (spare_nodes_.empty()) {
    nodes_.emplace_back();
  } else {
    id = spare_nodes_.back();
    spare_nodes_.pop_back();
  }
  (*this)[id] = {.hash = hash, .local = local, .parent = parent, .pins = 1, .priority = priority, .detached = detached};
  if (parent != no_node) ++(*this)[parent].children;
  if (!detached) table_.insert(hash, id);
  return id;
}

void BlockPool::recycle(NodeId id) {
  Node& node = (*this)[id];
  node.block = no_block;
  if (node.parent != no_node) --(*this)[node.parent].children;
  spare_nodes_.push_back(id);
}

void BlockPool::hollow(NodeId id) {
  Node& node = (*this)[id];
  lost_blocks_.emplace(id, std::exchange(node.block, no_block));
  if (!node.detached) --cached_;
}

void BlockPool::free_lost_blocks(NodeId id) {
  const auto [first, last] = lost_blocks_.equal_range(id);
  for (auto lost = first; lost != last; ++lost) give_back(lost->second);
  lost_blocks_.erase(first, last);
}

std::span<const BlockName> BlockPool::take(std::size_t count, std::vector<BlockId>& out) {
  const std::size_t unused = std::min(count, free_.size());
  out.insert(out.end(), free_.rbegin(), free_.rbegin() + static_cast<std::ptrdiff_t>(unused));
  free_.resize(free_.size() - unused);
  evicted_.clear();
  if (count > unused) evict(count - unused, out);
  return evicted_;
}

void BlockPool::evict(std::size_t count, std::vector<BlockId>& out) {
  const std::size_t first_spare = spare_nodes_.size();
  const std::size_t first_out = out.size();
  while (evicted_.size() < count) {
    NodeId id = heap_.front();
    heap_remove(0);
    // Climb while each parent in turn becomes the best victim. Hollow leaves go whatever the count.
    while (true) {
      const Node& node = (*this)[id];
      if (node.held()) {
        evicted_.push_back(name_of(node.hash));
        out.push_back(node.block);
      }
      recycle(id);
      id = node.parent;
      if (id == no_node || (*this)[id].children != 0 || (*this)[id].pins != 0) break;
      const bool must_wait = evicted_.size() == count || (!heap_.empty() && evicts_before(heap_.front(), id));
      if (must_wait && (*this)[id].held()) {
        heap_push(id);
        break;
      }
    }
  }
  // The table's cells are scattered, so they are erased afterwards, where they can be prefetched.
  for (std::size_t i = first_spare; i < spare_nodes_.size(); ++i) {
    if (i + prefetch_blocks < spare_nodes_.size()) table_.prefetch((*this)[spare_nodes_[i + prefetch_blocks]].hash);
    table_.erase((*this)[spare_nodes_[i]].hash, spare_nodes_[i]);
  }
  // A chain that was laid out in ascending blocks passes them on in that order, which lets transfers merge.
  std::reverse(out.begin() + static_cast<std::ptrdiff_t>(first_out), out.end());
  evictable_ -= count;
  cached_ -= count;
}

void BlockPool::take_exactly(std::span<const BlockId> blocks) {
  std::vector<bool> taken(capacity_);
  for (const BlockId block : blocks) taken[static_cast<std::size_t>(block)] = true;
  std::erase_if(free_, [&](BlockId block) { return taken[static_cast<std::size_t>(block)]; });
}

void BlockPool::take_free_from(BlockId lowest, std::vector<BlockId>& out) {
  const auto taken = std::ranges::stable_partition(free_, [&](BlockId block) { return block < lowest; });
  out.insert(out.end(), taken.begin(), taken.end());
  free_.erase(taken.begin(), taken.end());
}

void BlockPool::clear() {
  spare_nodes_.clear();
  for (Node& node : nodes_) node.children = 0;
  for (std::size_t i = nodes_.size(); i-- > 0;) {
    Node& node = nodes_[i];
    if (node.pins == 0) {
      if (node.held()) give_back(std::exchange(node.block, no_block));
      spare_nodes_.push_back(static_cast<NodeId>(i));
    } else {
      node.detached = true;
      if (node.parent != no_node) ++(*this)[node.parent].children;
    }
  }
  table_ = {};
  heap_.clear();
  cached_ = 0;
  evictable_ = 0;
}

bool BlockPool::evicts_before(NodeId a, NodeId b) const {
  const Node& left = (*this)[a];
  const Node& right = (*this)[b];
  return std::tie(left.priority, left.released_tick) < std::tie(right.priority, right.released_tick);
}

void BlockPool::heap_push(NodeId id) {
  heap_.push_back(id);
  heap_settle(heap_.size() - 1, id);
}

void BlockPool::heap_remove(std::size_t position) {
  const NodeId last = heap_.back();
  heap_.pop_back();
  if (position < heap_.size()) heap_settle(position, last);
}

// The standard heap functions cannot remove from the middle, which every hit does.
void BlockPool::heap_settle(std::size_t position, NodeId id) {
  const auto put = [&](NodeId moved) {
    heap_[position] = moved;
    (*this)[moved].heap_position = static_cast<std::uint32_t>(position);
  };
  while (position > 0 && evicts_before(id, heap_[(position - 1) / 2])) {
    put(heap_[(position - 1) / 2]);
    position = (position - 1) / 2;
  }
  for (std::size_t child = position * 2 + 1; child < heap_.size(); child = position * 2 + 1) {
    if (child + 1 < heap_.size() && evicts_before(heap_[child + 1], heap_[child])) ++child;
    if (!evicts_before(heap_[child], id)) break;
    put(heap_[child]);
    position = child;
  }
  put(id);
}

}  // namespace kvatlas::blockmgr
