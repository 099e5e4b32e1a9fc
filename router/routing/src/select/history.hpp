// The prompts that were routed lately, as a radix tree of block hashes, and the sources that they went to.
//
// It tells which sources should hold a prefix before their events say so, which blocks are in use at each, how widely
// a prefix is shared, and whether a missed prefix was ever seen. A node ends wherever a prompt ended or prompts parted,
// so a lookup compares arrays and visits few nodes. Beyond its memory limit the least recently used leaves go; nodes
// of unfinished requests stay. Not thread-safe.
#pragma once

#include <list>
#include <unordered_map>

#include "source_stats.hpp"

namespace kvatlas::routing {

class History {
 public:
  /// What one source was sent of a node's blocks.
  struct Visit {
    std::shared_ptr<SourceStats> source;
    SourceId id{};
    /// Its unfinished requests through the node, and those of them that have no first token yet.
    std::uint32_t active = 0;
    std::uint32_t pending = 0;
    /// When it last had these blocks for certain, and its written_tokens then.
    std::optional<Time> served;
    std::uint64_t written_tokens = 0;
    /// How many blocks it had announced and removed when it was last sent these blocks.
    std::uint64_t announced_blocks = 0;
    std::uint64_t removed_blocks = 0;
    /// A prompt that it was sent ended here, which is where a hybrid model keeps a resume point.
    bool ends_prompt = false;
  };

  struct Node {
    Node* parent = nullptr;
    std::uint64_t key = 0;
    std::vector<LocalHash> hashes;
    /// In the order of their ids, since every source of a large pool may visit a system prompt.
    std::vector<Visit> visits;
    /// The source that last had these blocks for certain. Its visit may have been dropped since.
    SourceId last_served_by{};
    /// The unfinished requests whose prompts pass through it. It can be evicted only while there are none.
    std::uint32_t active = 0;
    std::list<Node*>::iterator place;
    /// Some source has computed it.
    bool served = false;
    /// How many prompts matched up to here and no further, which tells how widely the prefix is shared. A system prompt
    /// gets a fork from every conversation, while each turn of one conversation forks at a node of its own.
    /// The count fades with the pool's turnovers, and `forks_as_of` is their number when it was last updated.
    double forks = 0;
    double forks_as_of = 0;

    /// A retry or a regenerated reply forks a conversation's own prefix too.
    static constexpr double private_forks = 2;

    /// Null if there is none.
    Visit* visit_of(SourceId id);
    const Visit* last_visit() { return served ? visit_of(last_served_by) : nullptr; }

    double recent_forks(const PoolStats& pool) const;
    bool is_widely_shared(const PoolStats& pool) const { return recent_forks(pool) > private_forks; }
  };

  /// A node on a prompt's path, and the prompt's blocks that match up to its end or up to a difference within it.
  struct Step {
    Node* node;
    std::size_t blocks;
    /// All the node's blocks match.
    bool whole;
  };

  explicit History(std::size_t max_bytes) : max_bytes_(max_bytes) {}

  void find(const Prompt& prompt, const PoolStats& pool, std::vector<Step>& path);

  /// Starts a request, and adds the blocks that it does not share to the source's load. `path` is what find() just
  /// gave. Returns the request's last node, which may be null, for the calls below.
  Node* begin(const Prompt& prompt, std::span<const Step> path, const std::shared_ptr<SourceStats>& source);
  /// `served` is nothing if the source did not compute the prompt.
  void end_prefill(Node* last, const SourceStats& source, std::optional<Time> served);
  void end(Node* last, SourceStats& source, std::optional<Time> served);

  // These two go through all nodes. Each gives whole chains of hashes, up to a limit on their number and their size.
  /// The prompts that a source has had since then, and that none of its later ones continues. The latest is first.
  std::vector<std::vector<LocalHash>> last_prompts(const SourceStats& source, Time since) const;
  /// A pool's widely shared prefixes. The one with the most forks is first.
  std::vector<std::vector<LocalHash>> shared_prefixes(const PoolStats& pool) const;

  std::size_t size_bytes() const { return bytes_; }

 private:
  Node* add_node(Node* parent, std::uint64_t key, std::span<const LocalHash> hashes);
  Node* split(Node& node, std::size_t head_blocks);
  void evict();

  const std::size_t max_bytes_;
  std::size_t bytes_ = 0;
  /// By a hash of the parent and the first block.
  std::unordered_map<std::uint64_t, std::unique_ptr<Node>> nodes_;
  /// Least recently used first. A node always comes after its children.
  std::list<Node*> idle_;
};

}  // namespace kvatlas::routing
