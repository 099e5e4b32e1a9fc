#pragma once

#include <deque>

#include "events/resolver.hpp"

namespace kvatlas {

/// A publisher's own record of what its cache holds, from which it answers snapshot requests. Not thread-safe.
///
/// It passes each change on to `changes` in resolved form: a block is stored once in a tier, always after its parent,
/// and only blocks that are held are removed.
class Mirror final : public Resolver {
 public:
  /// A disk tier that returns after a restart may announce this many blocks ahead of their parents.
  static constexpr std::size_t max_orphan_blocks = std::size_t{1} << 22;

  Mirror(EventSink& changes, bool count_copies) : Resolver(max_orphan_blocks, count_copies), changes_(changes) {}

  /// Appends the events that would fill an empty cache with the blocks held now, without copies and orphans.
  void snapshot(EventBatch& events) const;
  void dump(EventBatch& events) const override;

 private:
  using NodeId = std::uint32_t;
  static constexpr NodeId none = ~NodeId{0};

  // A node lives while a tier holds it or it has children. A free one has neither.
  struct Node {
    StoredBlock block;
    std::uint64_t path;  // a hash of every local hash from the root to here
    NodeId parent;
    std::uint32_t depth;
    std::uint32_t children;
    std::uint8_t tiers;
  };

  std::optional<LocalHash> local_of(BlockName name) const override;
  std::size_t attach(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override;
  void hold(Tier tier, std::span<const BlockName> names) override;
  void release(Tier tier, std::span<const BlockName> names) override;
  void release_all() override;

  NodeId make_node(NodeId parent, StoredBlock block, std::uint64_t path);
  void hold_node(Tier tier, Node& node);
  void retire(NodeId id);

  EventSink& changes_;
  std::deque<Node> nodes_;
  std::vector<NodeId> free_;
  FlatMap<BlockName, NodeId> by_name_;
  // Evicted nodes that have children. One is used again when its block returns, so chains of them cannot pile up.
  FlatMap<std::uint64_t, NodeId> evicted_by_path_;
};

}  // namespace kvatlas
