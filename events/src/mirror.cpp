#include "events/mirror.hpp"

#include "events/tree_dump.hpp"

namespace kvatlas {
namespace {

constexpr std::uint8_t bit_of(Tier tier) { return static_cast<std::uint8_t>(1U << static_cast<unsigned>(tier)); }

constexpr std::uint64_t extend_path(std::uint64_t path, LocalHash local) {
  return mix(mix(path) + static_cast<std::uint64_t>(local));
}

}  // namespace

std::optional<LocalHash> Mirror::local_of(BlockName name) const {
  const auto found = by_name_.find(name);
  if (found == by_name_.end()) return std::nullopt;
  return nodes_[found->second].block.local;
}

Mirror::NodeId Mirror::make_node(NodeId parent, StoredBlock block, std::uint64_t path) {
  if (const auto evicted = evicted_by_path_.find(path); evicted != evicted_by_path_.end()) {
    const NodeId id = evicted->second;
    evicted_by_path_.erase(evicted);
    nodes_[id].block = block;
    return id;
  }
  Node node{.block = block, .path = path, .parent = parent};
  if (parent != none) {
    node.depth = nodes_[parent].depth + 1;
    ++nodes_[parent].children;
  }
  if (free_.empty()) {
    nodes_.push_back(node);
    return static_cast<NodeId>(nodes_.size() - 1);
  }
  const NodeId id = free_.back();
  free_.pop_back();
  nodes_[id] = node;
  return id;
}

void Mirror::hold_node(Tier tier, Node& node) {
  if ((node.tiers & bit_of(tier)) != 0) return stored_again(tier, node.block.name);
  node.tiers |= bit_of(tier);
  gained(tier, 1, block_digest(node.block.name, node.block.local, node.depth, tier));
}

std::size_t Mirror::attach(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  NodeId last = parent ? by_name_.at(*parent) : none;
  std::size_t taken = 0;
  for (const StoredBlock& block : blocks) {
    const std::uint64_t path = extend_path(last == none ? 0 : nodes_[last].path, block.local);
    auto [entry, is_new] = by_name_.try_emplace(block.name, none);
    if (is_new) entry.value() = make_node(last, block, path);
    last = entry->second;
    if (nodes_[last].path != path) break;
    hold_node(tier, nodes_[last]);
    ++taken;
  }
  changes_.stored(tier, parent, blocks.first(taken));
  return taken;
}

void Mirror::hold(Tier tier, std::span<const BlockName> names) {
  for (const BlockName& name : names) {
    if (const auto found = by_name_.find(name); found != by_name_.end()) {
      hold_node(tier, nodes_[found->second]);
      changes_.stored_by_name(tier, {&name, 1});
    } else {
      stored_unknown(tier, name);
    }
  }
}

void Mirror::release(Tier tier, std::span<const BlockName> names) {
  for (const BlockName& name : names) {
    const auto found = by_name_.find(name);
    if (found == by_name_.end() || (nodes_[found->second].tiers & bit_of(tier)) == 0) {
      removed_unknown(tier, name);
      continue;
    }
    const NodeId id = found->second;
    Node& node = nodes_[id];
    node.tiers &= ~bit_of(tier);
    lost(tier, 1, block_digest(name, node.block.local, node.depth, tier));
    changes_.removed(tier, {&name, 1});
    if (node.tiers == 0) {
      by_name_.erase(name);
      retire(id);
    }
  }
}

void Mirror::retire(NodeId id) {
  if (nodes_[id].children > 0) {
    evicted_by_path_.try_emplace(nodes_[id].path, id);
    return;
  }
  while (true) {
    free_.push_back(id);
    id = nodes_[id].parent;
    if (id == none || --nodes_[id].children > 0 || nodes_[id].tiers != 0) return;
    const auto evicted = evicted_by_path_.find(nodes_[id].path);
    if (evicted != evicted_by_path_.end() && evicted->second == id) evicted_by_path_.erase(evicted);
  }
}

void Mirror::release_all() {
  nodes_.clear();
  free_.clear();
  by_name_.clear();
  evicted_by_path_.clear();
  changes_.cleared();
}

void Mirror::snapshot(EventBatch& events) const {
  // Depth first, so that a chain comes out as one event. The entry after the last node's lists the roots.
  const std::size_t count = nodes_.size();
  std::vector<NodeId> first_child(count + 1, none);
  std::vector<NodeId> next_sibling(count, none);
  for (NodeId id = 0; id < count; ++id) {
    const Node& node = nodes_[id];
    if (node.tiers == 0 && node.children == 0) continue;
    next_sibling[id] = std::exchange(first_child[node.parent == none ? count : node.parent], id);
  }

  TreeDump dump(events);
  std::vector<std::pair<NodeId, std::optional<BlockName>>> todo{{first_child[count], std::nullopt}};
  while (!todo.empty()) {
    const auto [id, parent] = todo.back();
    todo.pop_back();
    if (id == none) continue;
    const Node& node = nodes_[id];
    BlockName name = node.block.name;
    if (node.tiers != 0) {
      dump.add_held(parent, node.block, node.tiers);
    } else {
      name = dump.add_evicted(parent, node.block.local);
    }
    if (next_sibling[id] != none) todo.emplace_back(next_sibling[id], parent);
    todo.emplace_back(first_child[id], name);
  }
  dump.finish();
}

void Mirror::dump(EventBatch& events) const {
  snapshot(events);
  dump_unresolved(events);
}

}  // namespace kvatlas
