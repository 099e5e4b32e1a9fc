#include "events/learning/inferred_blocks.hpp"

#include <kvatlas/events/hashing.hpp>

#include <algorithm>

namespace kvatlas {
namespace {

/// Some publishers name their blocks by sequence hash, so a made-up name must be something else.
BlockName made_up_name(SequenceHash block) { return name_of(sequence_hash(block, LocalHash{0})); }

/// Reads a cache's dump, and finds the announced blocks that come after one prefix.
class BlocksAfter final : public EventSink {
 public:
  explicit BlocksAfter(SequenceHash last) : last_(last) {}

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    std::optional<Block> above;
    if (parent) {
      const auto found = blocks_.find(*parent);
      if (found == blocks_.end()) return;  // they are orphans
      above = found->second;
    }
    for (const StoredBlock& block : blocks) {
      const Block placed{sequence_hash(above ? std::optional(above->place) : std::nullopt, block.local),
                         above && (above->is_after || above->place == last_)};
      blocks_.try_emplace(block.name, placed).first.value().tiers |= bit_of(tier);
      above = placed;
    }
  }
  void stored_by_name(Tier tier, std::span<const BlockName> names) override {
    for (const BlockName name : names) {
      if (const auto found = blocks_.find(name); found != blocks_.end()) found.value().tiers |= bit_of(tier);
    }
  }
  void removed(Tier /*tier*/, std::span<const BlockName> names) override {
    for (const BlockName name : names) blocks_.erase(name);
  }
  void cleared() override { blocks_.clear(); }

  std::vector<BlockName> in(Tier tier) const {
    std::vector<BlockName> names;
    for (const auto& [name, block] : blocks_) {
      if (block.is_after && (block.tiers & bit_of(tier)) != 0 && name != made_up_name(block.place)) {
        names.push_back(name);
      }
    }
    return names;
  }

 private:
  struct Block {
    SequenceHash place;
    bool is_after;
    unsigned tiers = 0;
  };

  static unsigned bit_of(Tier tier) { return 1U << static_cast<unsigned>(tier); }

  SequenceHash last_;
  FlatMap<BlockName, Block> blocks_;
};

}  // namespace

void InferredBlocks::stored(std::optional<BlockName> parent, BlockName name) {
  if (const auto own = prefixes_.find(name); own != prefixes_.end()) own.value().returned = own->second.evicted;
  const auto prefix = parent ? prefixes_.find(*parent) : prefixes_.end();
  if (prefix != prefixes_.end() && prefix_of_child_.try_emplace(name, *parent).second) {
    prefix.value().children.push_back(name);
  }
}

void InferredBlocks::removed(Tier tier, std::span<const BlockName> names) {
  if (prefixes_.empty()) return;
  for (const BlockName name : names) {
    if (const auto child = prefix_of_child_.find(name); child != prefix_of_child_.end()) {
      changed_.push_back(child->second);
    }
    if (const auto prefix = prefixes_.find(name); prefix != prefixes_.end() && tier == Tier::device) {
      prefix.value().evicted = true;
      prefix.value().returned = false;
      changed_.push_back(name);
    }
  }
}

void InferredBlocks::cleared() {
  nodes_ = {};
  prefixes_ = {};
  prefix_of_child_ = {};
  changed_.clear();
}

void InferredBlocks::withdraw(BlockName name) {
  prefixes_.at(name).withdrawn = true;
  changed_.push_back(name);
}

void InferredBlocks::doubt_evidence(BlockName evidence) {
  for (const auto& [name, prefix] : prefixes_) {
    if (prefix.evidence == evidence) withdraw(name);
  }
}

bool InferredBlocks::passes_through(const Prefix& prefix, SequenceHash block) const {
  std::optional<SequenceHash> at = prefix.last;
  while (at && at != block) at = nodes_.at(*at).parent;
  return at.has_value();
}

void InferredBlocks::missed(std::span<const LocalHash> prefix, Time sent, std::optional<BlockName> evidence) {
  if (nodes_.empty()) return;
  const SequenceHash block = sequence_hashes(prefix).back();
  const auto node = nodes_.find(block);
  if (node == nodes_.end()) return;
  const bool was_inferred_before = node->second.since < sent;
  for (const auto& [name, other] : prefixes_) {
    const bool contradicted = was_inferred_before || (evidence && other.evidence == evidence);
    if (contradicted && passes_through(other, block)) withdraw(name);
  }
}

void InferredBlocks::update(Resolver& cache) {
  while (!changed_.empty()) {
    const BlockName name = changed_.back();
    changed_.pop_back();
    const auto found = prefixes_.find(name);
    if (found == prefixes_.end()) continue;
    Prefix& prefix = found.value();
    std::erase_if(prefix.children, [&](BlockName child) {
      const bool gone = !cache.knows(child);
      if (gone) prefix_of_child_.erase(child);
      return gone;
    });
    if (prefix.withdrawn) {
      drop_blocks_after(prefix.last, cache);
      for (std::size_t tier = 0; tier < tier_count; ++tier) cache.forget(static_cast<Tier>(tier), {&name, 1});
      on_dropped_(name);
    }
    if (prefix.withdrawn || prefix.evicted || prefix.children.empty()) remove(name, cache);
  }
}

// If the prefix was wrong, the blocks that were attached to it belong to other prompts. Left in place, they would score
// again as soon as the engine really stored that prefix.
void InferredBlocks::drop_blocks_after(SequenceHash last, Resolver& cache) {
  EventBatch dump;
  cache.dump(dump);
  BlocksAfter after(last);
  dump.play(after);
  for (const Tier tier : {Tier::device, Tier::host, Tier::disk}) {
    const std::vector<BlockName> names = after.in(tier);
    cache.forget(tier, names);
    removed(tier, names);
    for (const BlockName name : names) on_dropped_(name);
  }
}

void InferredBlocks::remove(BlockName name, Resolver& cache) {
  const Prefix& prefix = prefixes_.at(name);
  for (const BlockName child : prefix.children) prefix_of_child_.erase(child);
  std::vector<BlockName> names;
  if (!prefix.returned) names.push_back(name);
  for (std::optional<SequenceHash> at = prefix.last; at;) {
    Node& node = nodes_.at(*at);
    if (--node.users > 0) break;
    names.push_back(made_up_name(*at));
    nodes_.erase(*std::exchange(at, node.parent));
  }
  prefixes_.erase(name);
  cache.forget(Tier::device, names);
  shrink_if_sparse(nodes_);
}

void InferredBlocks::add(const Inference& inference, std::optional<BlockName> evidence, Resolver& cache, Time now) {
  if (prefixes_.contains(inference.name)) remove(inference.name, cache);  // the index's memory limit has dropped it
  if (nodes_.size() + inference.prefix.size() > max_blocks) return;

  EventBatch events;
  std::optional<SequenceHash> last;
  std::optional<BlockName> parent;
  for (const LocalHash local : inference.prefix) {
    const SequenceHash place = sequence_hash(last, local);
    if (nodes_.try_emplace(place, Node{local, last, now}).second && last) ++nodes_.at(*last).users;
    parent = last ? std::optional(made_up_name(*last)) : std::nullopt;
    const StoredBlock block{made_up_name(place), local};
    if (!cache.knows(block.name)) events.stored(Tier::device, parent, {&block, 1});
    last = place;
  }
  // The engine's name becomes a second name of the last block, which attaches the orphans.
  const StoredBlock named{inference.name, inference.prefix.back()};
  events.stored(Tier::device, parent, {&named, 1});
  events.play(cache);

  ++nodes_.at(*last).users;
  prefixes_.emplace(inference.name, Prefix{*last, evidence});
  for (const BlockName child : inference.children) stored(inference.name, child);
  changed_.push_back(inference.name);
}

std::vector<Inference> InferredBlocks::inferences() const {
  std::vector<Inference> all;
  for (const auto& [name, prefix] : prefixes_) {
    Inference& inference = all.emplace_back(Inference{{}, name, prefix.children});
    for (std::optional<SequenceHash> at = prefix.last; at; at = nodes_.at(*at).parent) {
      inference.prefix.push_back(nodes_.at(*at).local);
    }
    std::ranges::reverse(inference.prefix);
  }
  return all;
}

std::vector<BlockName> InferredBlocks::names() const {
  std::vector<BlockName> names;
  for (const auto& [name, prefix] : prefixes_) names.push_back(name);
  for (const auto& [place, node] : nodes_) names.push_back(made_up_name(place));
  return names;
}

}  // namespace kvatlas
