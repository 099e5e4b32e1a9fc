// Works out a hybrid model's resume points from the blocks that each of its cache groups holds. It is not thread-safe.
//
// The groups of one engine share their block names: a name stands for the prompt up to the end of that block. The
// full-attention group's events come through the EventSink methods, and they alone say which block follows which. The
// other groups' events are lists of names, and may come before or after those. A block's end is a resume point of a
// tier if that tier has the block itself, the state of each Mamba group at that block, and each sliding-window group's
// blocks as far back as its window reaches.
#pragma once

#include <kvatlas/events/event_sink.hpp>

#include <array>
#include <vector>

#include "events/flat_map.hpp"

namespace kvatlas {

/// A cache group that is not of full attention.
struct CacheGroup {
  /// Tokens in one of its blocks; 0 if unknown.
  std::uint32_t block_size = 0;
  /// The length of its sliding window. It is 0 for a Mamba group, which needs only its last block.
  std::uint32_t window_tokens = 0;

  friend bool operator==(const CacheGroup&, const CacheGroup&) = default;
};

class ResumePoints final : public EventSink {
 public:
  /// Further groups are not followed, and further blocks never become resume points.
  static constexpr std::size_t max_groups = 31;
  static constexpr std::size_t max_blocks = std::size_t{1} << 23;
  /// Of a longer window, only this many blocks are checked.
  static constexpr std::uint32_t max_window_blocks = 4096;

  /// In place of an id, this stands for all the groups that the tier needs.
  static constexpr std::uint32_t every_group = ~std::uint32_t{0};

  /// Starts to follow a group, under any id that the caller likes, or updates what is known of it.
  void follow(std::uint32_t id, CacheGroup group);
  bool follows(std::uint32_t id) const { return bit_of(id) != 0; }
  /// Whether any group is followed. Until then there is no need to pass on the full-attention events.
  bool active() const { return !groups_.empty(); }
  /// The tiers in which a hit must end at a resume point. The lower ones do once a group has stored a block there,
  /// because some connectors announce only the full-attention group.
  std::array<bool, tier_count> needed() const { return {active(), offloads_groups_, offloads_groups_}; }

  /// Whether two stores of a block on the device need two removals.
  void count_copies(bool count) { count_copies_ = count; }
  /// Says that the lower tiers keep this many of a group's blocks under the name of the last one.
  void set_offload_span(std::uint32_t blocks);

  void group_stored(Tier tier, std::uint32_t id, std::span<const BlockName> names);
  void group_removed(Tier tier, std::uint32_t id, std::span<const BlockName> names);

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override;
  void stored_by_name(Tier tier, std::span<const BlockName> names) override;
  void removed(Tier tier, std::span<const BlockName> names) override;
  /// These two expect the sink of flush() to be cleared likewise, so they announce no removals.
  void cleared() override;
  void cleared_tier(Tier tier) override;

  /// Announces the resume points that have come or gone since the last call. `out` must have had the full-attention
  /// events by now, whose blocks are of `block_size` tokens.
  void flush(std::uint32_t block_size, EventSink& out);

  /// The state after a flush, for a checkpoint. load() throws DecodeError for words that save() cannot have made.
  std::vector<std::uint64_t> save() const;
  void load(std::span<const std::uint64_t> words);

  std::size_t block_count() const { return by_name_.size(); }

 private:
  using NodeId = std::uint32_t;
  /// Bit 0 stands for the full-attention group, and bit n + 1 for groups_[n].
  using Groups = std::uint32_t;
  static constexpr NodeId none = ~NodeId{0};
  static constexpr Groups full_attention = 1;

  /// How a node has changed since the last flush. A loss can only end resume points, which is quicker to check.
  enum class Change : std::uint8_t { unchanged, loss, any };

  /// A node lives while some group holds its block in some tier, or while it has children.
  struct Node {
    BlockName name{};
    std::array<Groups, tier_count> held{};
    NodeId parent = none;
    NodeId first_child = none;
    NodeId next_sibling = none;
    NodeId previous_sibling = none;
    /// Bit n says that it has been announced as a resume point of tier n.
    std::uint8_t announced = 0;
    /// Its place is known: it follows `parent`, or starts a prompt if it has none.
    bool placed = false;
    /// Its stores were missed, but the engine has since continued from it, so it counts as a device's resume point.
    bool assumed = false;
    Change change = Change::unchanged;
  };

  Groups bit_of(std::uint32_t id) const;
  NodeId find(BlockName name) const;
  NodeId find_or_add(BlockName name);
  void place(NodeId id, NodeId parent);
  void mark_changed(NodeId id, Change change = Change::any);
  void hold(Tier tier, Groups group, NodeId id);
  void release(Tier tier, Groups group, std::span<const BlockName> names);
  void check_survivor(Tier tier, Groups group, BlockName name);

  void work_out_needs(std::uint32_t block_size);
  bool is_resume_point(NodeId id, Tier tier) const;
  void announce(NodeId id, Change change, EventSink& out);
  void announce_below(NodeId id, EventSink& out);
  void free_if_unused(NodeId id, EventSink& out);

  std::vector<std::pair<std::uint32_t, CacheGroup>> groups_;
  bool offloads_groups_ = false;
  bool count_copies_ = false;
  std::uint32_t offload_span_ = 1;
  /// For the device and for the lower tiers: the groups that must hold the block 0, 1, 2... places before a resume
  /// point. They were worked out for blocks of `needs_block_size_` tokens, which is 0 while they are out of date.
  std::array<std::vector<Groups>, 2> needs_;
  std::uint32_t needs_block_size_ = 0;

  std::vector<Node> nodes_;
  std::vector<NodeId> free_;
  std::vector<NodeId> changed_;
  FlatMap<BlockName, NodeId> by_name_;
  /// By node and group, the device's copies of a block beyond the first.
  FlatMap<std::uint64_t, std::uint32_t> further_copies_;
  /// What the lower tiers held when the device was last cleared, as in Resolver.
  std::array<FlatMap<BlockName, Groups>, tier_count> survivors_;
};

}  // namespace kvatlas
