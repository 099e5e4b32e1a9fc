// A hash table from sequence hash to a block pool's node. It is not thread-safe.
//
// It probes linearly over 8-byte cells, is at most half full, and has no tombstones. A cell keeps 32 bits of the hash,
// which also give the cell's first position, so a node is read only when it is likely to match.
#pragma once

#include <kvatlas/blockmgr/block.hpp>

#include <utility>
#include <vector>

namespace kvatlas::blockmgr {

inline constexpr NodeId no_node{~std::uint32_t{0}};

class NodeTable {
 public:
  /// The node for which `is_wanted` holds, among those that may have this hash.
  template <typename IsWanted>
  NodeId find(SequenceHash hash, IsWanted is_wanted) const {
    const std::uint32_t tag = tag_of(hash);
    for (std::size_t at = tag & mask_; cells_[at].node != no_node; at = (at + 1) & mask_) {
      if (cells_[at].tag == tag && is_wanted(cells_[at].node)) return cells_[at].node;
    }
    return no_node;
  }

  void insert(SequenceHash hash, NodeId node) {
    if (++size_ * 2 > cells_.size()) grow();
    place({tag_of(hash), node});
  }

  /// The node must be there.
  void erase(SequenceHash hash, NodeId node) {
    std::size_t hole = tag_of(hash) & mask_;
    while (cells_[hole].node != node) hole = (hole + 1) & mask_;
    for (std::size_t at = (hole + 1) & mask_; cells_[at].node != no_node; at = (at + 1) & mask_) {
      const bool home_is_not_past_hole = ((at - cells_[at].tag) & mask_) >= ((at - hole) & mask_);
      if (home_is_not_past_hole) cells_[std::exchange(hole, at)] = cells_[at];
    }
    cells_[hole] = {};
    --size_;
  }

  void prefetch(SequenceHash hash) const { __builtin_prefetch(&cells_[tag_of(hash) & mask_]); }

 private:
  struct Cell {
    std::uint32_t tag = 0;
    NodeId node = no_node;
  };

  // A first block's sequence hash is the caller's local hash, which may be a small number.
  static std::uint32_t tag_of(SequenceHash hash) {
    return static_cast<std::uint32_t>(static_cast<std::uint64_t>(hash) * 0x9E3779B97F4A7C15ULL >> 32);
  }

  void place(Cell cell) {
    std::size_t at = cell.tag & mask_;
    while (cells_[at].node != no_node) at = (at + 1) & mask_;
    cells_[at] = cell;
  }

  void grow() {
    const std::vector<Cell> old = std::exchange(cells_, std::vector<Cell>(cells_.size() * 2));
    mask_ = cells_.size() - 1;
    for (const Cell cell : old) {
      if (cell.node != no_node) place(cell);
    }
  }

  std::vector<Cell> cells_ = std::vector<Cell>(16);
  std::size_t mask_ = 15;
  std::size_t size_ = 0;
};

}  // namespace kvatlas::blockmgr
