// The blocks that an engine is known to hold although it never announced them. It is not thread-safe.
//
// An inference says that a block, of which only the name was known, is the last of a certain prefix. That prefix is put
// into the cache under made-up names, and the blocks that waited for the name are attached to it.
//
// The engine's removals of the prefix use names that nobody knows, so they cannot be seen. But engines evict leaves
// first. So the prefix stays only while its last block has not been removed and some announced block follows it.
#pragma once

#include <functional>

#include "base/time.hpp"
#include "events/resolver.hpp"

namespace kvatlas {

struct Inference {
  std::vector<LocalHash> prefix;
  /// The engine's name for the prefix's last block.
  BlockName name;
  /// The announced blocks that directly follow it.
  std::vector<BlockName> children;
};

class InferredBlocks {
 public:
  /// At this many blocks, nothing more is inferred until some of them go.
  static constexpr std::size_t max_blocks = std::size_t{1} << 21;

  /// Hears of each block that is taken out of the cache because it may have been put in the wrong place.
  using OnDropped = std::function<void(BlockName)>;

  explicit InferredBlocks(OnDropped on_dropped) : on_dropped_(std::move(on_dropped)) {}

  // The engine's events.
  void stored(std::optional<BlockName> parent, BlockName name);
  void removed(Tier tier, std::span<const BlockName> names);
  void cleared();

  /// Withdraws the inference that was made from this block.
  void doubt_evidence(BlockName evidence);
  /// The engine did not hold the last block of `prefix` for a request. Withdraws each inference that says otherwise, if
  /// it was made before the request was sent or from the request's own `evidence`.
  void missed(std::span<const LocalHash> prefix, Time sent, std::optional<BlockName> evidence);

  /// Whether update() has anything to do.
  bool has_changes() const { return !changed_.empty(); }
  /// Takes out of the cache what the calls above have ended or withdrawn.
  void update(Resolver& cache);
  /// Puts a prefix into the cache. `evidence` is the block whose match with a prompt led to it.
  void add(const Inference& inference, std::optional<BlockName> evidence, Resolver& cache, Time now);

  std::size_t size() const { return nodes_.size(); }
  /// For a checkpoint: the inferences, and the names under which their blocks are in the cache.
  std::vector<Inference> inferences() const;
  std::vector<BlockName> names() const;

 private:
  /// A block of one or more prefixes.
  struct Node {
    LocalHash local;
    std::optional<SequenceHash> parent;
    Time since;
    /// The nodes that follow it, and the prefixes that end with it.
    std::uint32_t users = 0;
  };
  struct Prefix {
    SequenceHash last;
    std::optional<BlockName> evidence;
    std::vector<BlockName> children;
    bool evicted = false;
    /// After its last block was evicted, the engine stored that again. The block is then no longer ours to remove.
    bool returned = false;
    bool withdrawn = false;
  };

  void withdraw(BlockName name);
  bool passes_through(const Prefix& prefix, SequenceHash block) const;
  void drop_blocks_after(SequenceHash last, Resolver& cache);
  void remove(BlockName name, Resolver& cache);

  OnDropped on_dropped_;
  FlatMap<SequenceHash, Node> nodes_;
  /// By the engine's name for their last block.
  FlatMap<BlockName, Prefix> prefixes_;
  FlatMap<BlockName, BlockName> prefix_of_child_;
  /// The prefixes that update() must look at.
  std::vector<BlockName> changed_;
};

}  // namespace kvatlas
