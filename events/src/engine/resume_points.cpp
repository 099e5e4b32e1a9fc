#include "events/engine/resume_points.hpp"

#include <kvatlas/events/resume_point.hpp>

#include <algorithm>

#include "base/decode_error.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t at(Tier tier) { return static_cast<std::size_t>(tier); }
constexpr std::uint64_t copy_key(std::uint32_t node, std::uint32_t group) { return std::uint64_t{node} << 32 | group; }
constexpr std::uint64_t divide_up(std::uint64_t a, std::uint64_t b) { return (a + b - 1) / b; }

// The flags of a node in a checkpoint. The lowest three bits are its `announced`.
constexpr std::uint64_t saved_announced = 7;
constexpr std::uint64_t saved_placed = 8;
constexpr std::uint64_t saved_assumed = 16;
constexpr std::uint64_t saved_parent = 32;

}  // namespace

ResumePoints::Groups ResumePoints::bit_of(std::uint32_t id) const {
  for (std::size_t place = 0; place < groups_.size(); ++place) {
    if (groups_[place].first == id) return Groups{2} << place;
  }
  return 0;
}

void ResumePoints::follow(std::uint32_t id, CacheGroup group) {
  const auto known = std::ranges::find(groups_, id, [](const auto& entry) { return entry.first; });
  if (known == groups_.end()) {
    if (groups_.size() == max_groups) return;
    groups_.emplace_back(id, group);
  } else {
    // A smaller size is that of a partial block.
    group.block_size = std::max(group.block_size, known->second.block_size);
    group.window_tokens = std::max(group.window_tokens, known->second.window_tokens);
    if (std::exchange(known->second, group) == group) return;
  }
  needs_block_size_ = 0;
}

void ResumePoints::set_offload_span(std::uint32_t blocks) {
  blocks = std::clamp(blocks, 1U, max_window_blocks);
  if (std::exchange(offload_span_, blocks) != blocks) needs_block_size_ = 0;
}

ResumePoints::NodeId ResumePoints::find(BlockName name) const {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? none : found->second;
}

ResumePoints::NodeId ResumePoints::find_or_add(BlockName name) {
  if (const NodeId known = find(name); known != none || by_name_.size() >= max_blocks) return known;
  if (free_.empty()) {
    free_.push_back(static_cast<NodeId>(nodes_.size()));
    nodes_.emplace_back();
  }
  const NodeId id = free_.back();
  free_.pop_back();
  nodes_[id] = {.name = name};
  by_name_.emplace(name, id);
  mark_changed(id);
  return id;
}

void ResumePoints::place(NodeId id, NodeId parent) {
  Node& node = nodes_[id];
  if (std::exchange(node.placed, true)) return;
  mark_changed(id);
  node.parent = parent;
  if (parent == none) return;
  node.next_sibling = std::exchange(nodes_[parent].first_child, id);
  if (node.next_sibling != none) nodes_[node.next_sibling].previous_sibling = id;
}

void ResumePoints::mark_changed(NodeId id, Change change) {
  if (nodes_[id].change == Change::unchanged) changed_.push_back(id);
  nodes_[id].change = std::max(nodes_[id].change, change);
}

void ResumePoints::hold(Tier tier, Groups group, NodeId id) {
  if (id == none) return;
  if (!survivors_[at(tier)].empty()) check_survivor(tier, group, nodes_[id].name);
  Groups& held = nodes_[id].held[at(tier)];
  if ((held & group) == 0) {
    held |= group;
    mark_changed(id);
  } else if (tier == Tier::device && count_copies_) {
    ++further_copies_[copy_key(id, group)];
  }
}

// A lower tier that stores a full-attention block again was cleared with the device, and so were its other groups.
void ResumePoints::check_survivor(Tier tier, Groups group, BlockName name) {
  auto& survivors = survivors_[at(tier)];
  const auto found = survivors.find(name);
  if (found == survivors.end() || (found->second & group) == 0) return;
  found.value() &= ~group;
  if (group != full_attention) return;
  for (const auto& [survivor, groups] : std::exchange(survivors, {})) {
    if (const NodeId id = find(survivor); id != none) {
      nodes_[id].held[at(tier)] &= ~groups;
      mark_changed(id);
    }
  }
}

void ResumePoints::release(Tier tier, Groups group, std::span<const BlockName> names) {
  for (const BlockName name : names) {
    const NodeId id = find(name);
    if (id == none) continue;
    if (survivors_[at(tier)].contains(name)) survivors_[at(tier)] = FlatMap<BlockName, Groups>();
    if (tier == Tier::device) {
      if (const auto copies = further_copies_.find(copy_key(id, group)); copies != further_copies_.end()) {
        if (--copies.value() == 0) further_copies_.erase(copies);
        continue;
      }
      nodes_[id].assumed = false;
    }
    nodes_[id].held[at(tier)] &= ~group;
    mark_changed(id, Change::loss);
  }
}

void ResumePoints::group_stored(Tier tier, std::uint32_t id, std::span<const BlockName> names) {
  if (id == every_group && needed()[at(tier)]) {
    for (const auto& [each, group] : groups_) {
      for (const BlockName name : names) hold(tier, bit_of(each), find_or_add(name));
    }
  }
  const Groups group = bit_of(id);
  if (group == 0) return;
  if (tier != Tier::device && !std::exchange(offloads_groups_, true)) needs_block_size_ = 0;
  for (const BlockName name : names) hold(tier, group, find_or_add(name));
}

void ResumePoints::group_removed(Tier tier, std::uint32_t id, std::span<const BlockName> names) {
  for (const auto& [each, group] : groups_) {
    if (id == each || id == every_group) release(tier, bit_of(each), names);
  }
}

void ResumePoints::stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) {
  NodeId above = parent ? find_or_add(*parent) : none;
  if (parent && above == none) return;
  if (parent && tier == Tier::device && !nodes_[above].placed && !std::exchange(nodes_[above].assumed, true)) {
    mark_changed(above);
  }
  for (const StoredBlock& block : blocks) {
    const NodeId id = block.local == resume_hash ? none : find_or_add(block.name);
    if (id == none || id == above) return;
    place(id, std::exchange(above, id));
    if (tier == Tier::device) nodes_[id].assumed = false;
    hold(tier, full_attention, id);
  }
}

void ResumePoints::stored_by_name(Tier tier, std::span<const BlockName> names) {
  for (const BlockName name : names) hold(tier, full_attention, find(name));
}

void ResumePoints::removed(Tier tier, std::span<const BlockName> names) { release(tier, full_attention, names); }

void ResumePoints::cleared() {
  nodes_.clear();
  free_.clear();
  changed_.clear();
  by_name_.clear();
  further_copies_.clear();
  survivors_ = {};
}

void ResumePoints::cleared_tier(Tier tier) {
  if (tier == Tier::device) {
    further_copies_.clear();
    survivors_ = {};
  }
  survivors_[at(tier)].clear();
  for (const auto& [name, id] : by_name_) {
    Node& node = nodes_[id];
    node.held[at(tier)] = 0;
    node.announced &= ~(1U << at(tier));
    mark_changed(id);
    if (tier != Tier::device) continue;
    node.assumed = false;
    for (const Tier lower : {Tier::host, Tier::disk}) {
      if (node.held[at(lower)] != 0) survivors_[at(lower)].emplace(name, node.held[at(lower)]);
    }
  }
}

// A group's blocks may be larger than the full-attention group's, and then only every so many nodes are among them. If
// they are smaller, only those that end with a full-attention block can be placed, and these stand for the others.
void ResumePoints::work_out_needs(std::uint32_t block_size) {
  needs_block_size_ = block_size;
  for (std::size_t lower = 0; lower < needs_.size(); ++lower) {
    std::vector<Groups>& needs = needs_[lower];
    needs.assign(1, full_attention);
    for (const auto& [id, group] : groups_) {
      const std::uint64_t size = group.block_size != 0 ? group.block_size : block_size;
      // The token that is computed next is part of its own window.
      const std::uint64_t window = divide_up(std::max(group.window_tokens, 2U) - 1, size) * size;
      const std::size_t reach =
          group.window_tokens == 0 ? 1 : std::min<std::uint64_t>(divide_up(window, block_size), max_window_blocks);
      const std::size_t step = std::max<std::uint64_t>(1, size * (lower != 0 ? offload_span_ : 1) / block_size);
      for (std::size_t distance = 0; distance < reach; distance += step) {
        needs.resize(std::max(needs.size(), distance + 1));
        needs[distance] |= bit_of(id);
      }
    }
  }
  for (const auto& [name, id] : by_name_) mark_changed(id);
}

bool ResumePoints::is_resume_point(NodeId id, Tier tier) const {
  if (tier == Tier::device) {
    if (nodes_[id].assumed) return true;
  } else if (!offloads_groups_ || nodes_[id].held[at(tier)] == 0) {
    return false;
  }
  for (const Groups needed : needs_[tier == Tier::device ? 0 : 1]) {
    const Node& node = nodes_[id];
    if (node.assumed && tier == Tier::device) return true;
    // A load from disk takes what it can from host memory.
    const Groups held = node.held[at(tier)] | (tier == Tier::disk ? node.held[at(Tier::host)] : 0);
    if (!node.placed || (held & needed) != needed) return false;
    id = node.parent;
    if (id == none) break;
  }
  return true;
}

void ResumePoints::announce(NodeId id, Change change, EventSink& out) {
  Node& node = nodes_[id];
  for (const Tier tier : {Tier::device, Tier::host, Tier::disk}) {
    const bool was_point = (node.announced >> at(tier) & 1) != 0;
    const bool is_point = (was_point || change == Change::any) && is_resume_point(id, tier);
    if (is_point == was_point) continue;
    node.announced ^= 1U << at(tier);
    const StoredBlock point = resume_point_after(node.name);
    is_point ? out.stored(tier, node.name, {&point, 1}) : out.removed(tier, {&point.name, 1});
  }
}

// A block matters to every node whose window includes it. A node that has changed as much looks after those below it.
void ResumePoints::announce_below(NodeId id, EventSink& out) {
  const std::size_t reach = std::max(needs_[0].size(), needs_[1].size());
  if (reach == 1) return;
  const Change change = nodes_[id].change;
  std::size_t depth = 1;
  for (NodeId next = nodes_[id].first_child; next != none;) {
    if (nodes_[next].change < change) {
      announce(next, change, out);
      if (depth + 1 < reach && nodes_[next].first_child != none) {
        next = nodes_[next].first_child;
        ++depth;
        continue;
      }
    }
    for (; depth > 1 && nodes_[next].next_sibling == none; --depth) next = nodes_[next].parent;
    next = nodes_[next].next_sibling;
  }
}

void ResumePoints::free_if_unused(NodeId id, EventSink& out) {
  while (id != none) {
    Node& node = nodes_[id];
    const bool is_held = (node.held[0] | node.held[1] | node.held[2]) != 0;
    if (is_held || node.first_child != none || node.change != Change::unchanged) return;
    if (std::exchange(node.assumed, false)) announce(id, Change::loss, out);
    if (node.next_sibling != none) nodes_[node.next_sibling].previous_sibling = node.previous_sibling;
    if (node.previous_sibling != none) {
      nodes_[node.previous_sibling].next_sibling = node.next_sibling;
    } else if (node.parent != none) {
      nodes_[node.parent].first_child = node.next_sibling;
    }
    by_name_.erase(node.name);
    free_.push_back(std::exchange(id, node.parent));
  }
}

void ResumePoints::flush(std::uint32_t block_size, EventSink& out) {
  // Before the first full-attention block there is no resume point, whatever the size.
  block_size = std::max(block_size, 1U);
  if (needs_block_size_ != block_size) work_out_needs(block_size);
  for (const NodeId id : changed_) {
    announce(id, nodes_[id].change, out);
    announce_below(id, out);
  }
  for (const NodeId id : changed_) {
    nodes_[id].change = Change::unchanged;
    free_if_unused(id, out);
  }
  changed_.clear();
  shrink_if_sparse(by_name_);
}

std::vector<std::uint64_t> ResumePoints::save() const {
  std::vector<std::uint64_t> words{offloads_groups_ ? 1U : 0U, offload_span_, groups_.size()};
  for (const auto& [id, group] : groups_) words.insert(words.end(), {id, group.block_size, group.window_tokens});
  const auto name_at = [&](NodeId id) { return id == none ? 0 : static_cast<std::uint64_t>(nodes_[id].name); };
  words.push_back(by_name_.size());
  for (const auto& [name, id] : by_name_) {
    const Node& node = nodes_[id];
    const std::uint64_t flags = node.announced | (node.placed ? saved_placed : 0) | (node.assumed ? saved_assumed : 0) |
                                (node.parent != none ? saved_parent : 0);
    words.insert(words.end(), {name_at(id), name_at(node.parent), flags, node.held[0], node.held[1], node.held[2]});
  }
  for (const auto& [key, copies] : further_copies_) {
    words.insert(words.end(), {name_at(static_cast<NodeId>(key >> 32)), static_cast<Groups>(key), copies});
  }
  return words;
}

void ResumePoints::load(std::span<const std::uint64_t> words) {
  const auto check = [](bool sound) {
    if (!sound) throw DecodeError("the checkpoint is damaged: its cache groups make no sense");
  };
  const auto word = [&] {
    check(!words.empty());
    return std::exchange(words, words.subspan(1)).front();
  };
  const auto small = [&] { return static_cast<std::uint32_t>(word()); };
  const auto node = [&](std::uint64_t name) {
    const NodeId id = find_or_add(BlockName{name});
    check(id != none);
    return id;
  };
  offloads_groups_ = word() != 0;
  set_offload_span(small());
  for (std::uint64_t left = word(); left > 0; --left) {
    const std::uint32_t id = small();
    follow(id, {small(), small()});
  }
  for (std::uint64_t left = word(); left > 0; --left) {
    const NodeId id = node(word());
    const std::uint64_t parent = word();
    const std::uint64_t flags = word();
    if ((flags & saved_placed) != 0) place(id, (flags & saved_parent) != 0 ? node(parent) : none);
    nodes_[id].announced = flags & saved_announced;
    nodes_[id].assumed = (flags & saved_assumed) != 0;
    nodes_[id].held = {small(), small(), small()};
  }
  while (!words.empty()) {
    const NodeId id = find(BlockName{word()});
    const Groups group = small();
    const std::uint32_t copies = small();
    check(id != none && copies > 0 && (nodes_[id].held[0] & group) != 0);
    further_copies_[copy_key(id, group)] = copies;
  }
}

}  // namespace kvatlas
