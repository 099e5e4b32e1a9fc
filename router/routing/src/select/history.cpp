#include "history.hpp"

#include <algorithm>
#include <cmath>
#include <unordered_set>
#include <utility>

namespace kvatlas::routing {
namespace {

using Node = History::Node;
using Visit = History::Visit;

/// The table entry, the list entry and the allocator's headers.
constexpr std::size_t node_overhead_bytes = 144;

std::size_t size_of(const Node& node) {
  return sizeof(Node) + node_overhead_bytes + node.hashes.capacity() * sizeof(LocalHash) +
         node.visits.capacity() * sizeof(Visit);
}

std::uint64_t key_under(std::uint64_t parent, LocalHash first) {
  return static_cast<std::uint64_t>(sequence_hash(SequenceHash{parent}, first));
}

std::uint64_t key_under(const Node* parent, LocalHash first) {
  return key_under(reinterpret_cast<std::uintptr_t>(parent), first);
}

std::vector<Visit>::iterator place_of(Node& node, SourceId id) {
  return std::ranges::lower_bound(node.visits, id, {}, &Visit::id);
}

void mark_served(Node& node, Visit& visit, std::optional<Time> served) {
  if (!served) return;
  if (const Visit* last = node.last_visit(); last == nullptr || last->served <= served) node.last_served_by = visit.id;
  node.served = true;
  visit.served = std::max(served, visit.served);
  visit.written_tokens = visit.source->written_tokens;
}

/// The chains that end in the nodes with the highest ranks.
template <typename Rank>
std::vector<std::vector<LocalHash>> best_chains(std::vector<std::pair<Rank, const Node*>> ranked, std::size_t most) {
  constexpr std::size_t max_hashes = std::size_t{1} << 22;
  std::ranges::sort(ranked, std::greater(), &std::pair<Rank, const Node*>::first);
  std::vector<std::vector<LocalHash>> chains;
  for (std::size_t hashes = 0; chains.size() < std::min(ranked.size(), most) && hashes < max_hashes;) {
    std::vector<LocalHash> chain;
    for (const Node* node = ranked[chains.size()].second; node; node = node->parent) {
      chain.insert(chain.end(), node->hashes.rbegin(), node->hashes.rend());
    }
    std::ranges::reverse(chain);
    hashes += chain.size();
    chains.push_back(std::move(chain));
  }
  return chains;
}

}  // namespace

std::vector<std::vector<LocalHash>> History::last_prompts(const SourceStats& source, Time since) const {
  constexpr std::size_t max_prompts = 4096;
  std::vector<std::pair<Time, const Node*>> prompts;
  std::unordered_set<const Node*> continued;
  for (const auto& [key, node] : nodes_) {
    const Visit* const visit = node->visit_of(source.id);
    if (visit == nullptr || !visit->served || (*visit->served < since && visit->active == 0)) continue;
    prompts.emplace_back(*visit->served, node.get());
    continued.insert(node->parent);
  }
  std::erase_if(prompts, [&](const auto& prompt) { return continued.contains(prompt.second); });
  return best_chains(std::move(prompts), max_prompts);
}

std::vector<std::vector<LocalHash>> History::shared_prefixes(const PoolStats& pool) const {
  constexpr std::size_t max_prefixes = 32;
  std::vector<std::pair<double, const Node*>> prefixes;
  for (const auto& [key, node] : nodes_) {
    const bool is_of_pool = !node->visits.empty() && node->visits.front().source->pool.get() == &pool;
    if (is_of_pool && node->is_widely_shared(pool)) prefixes.emplace_back(node->recent_forks(pool), node.get());
  }
  return best_chains(std::move(prefixes), max_prefixes);
}

Visit* Node::visit_of(SourceId id) {
  const auto found = place_of(*this, id);
  return found != visits.end() && found->id == id ? &*found : nullptr;
}

double Node::recent_forks(const PoolStats& pool) const {
  return forks > 0 ? forks * std::exp(forks_as_of - pool.turnovers) : 0;
}

void History::find(const Prompt& prompt, const PoolStats& pool, std::vector<Step>& path) {
  path.clear();
  const std::span<const LocalHash> hashes = prompt.hashes;
  const Node* parent = nullptr;
  for (std::size_t blocks = 0; blocks < hashes.size();) {
    const auto found = nodes_.find(parent ? key_under(parent, hashes[blocks]) : key_under(pool.salt, hashes[blocks]));
    if (found == nodes_.end()) return;
    Node& node = *found->second;
    if (node.parent != parent || node.hashes.front() != hashes[blocks]) return;
    const auto differs = std::ranges::mismatch(node.hashes, hashes.subspan(blocks)).in1;
    blocks += differs - node.hashes.begin();
    path.push_back({&node, blocks, differs == node.hashes.end()});
    if (differs != node.hashes.end()) return;
    parent = &node;
  }
}

Node* History::begin(const Prompt& prompt, std::span<const Step> path, const std::shared_ptr<SourceStats>& source) {
  const PoolStats& pool = *source->pool;
  // Only unfinished requests can take it this far. Further ones are then routed without being remembered.
  if (bytes_ > max_bytes_ && idle_.empty()) return nullptr;

  Node* last = nullptr;
  std::size_t known = 0;
  if (!path.empty()) {
    last = path.back().node;
    known = path.back().blocks;
    const std::size_t within = known - (path.size() > 1 ? path[path.size() - 2].blocks : 0);
    if (within < last->hashes.size()) last = split(*last, within);
    if (!last) return nullptr;
    last->forks = last->recent_forks(pool) + 1;
    last->forks_as_of = pool.turnovers;
  }
  if (const auto rest = std::span(prompt.hashes).subspan(known); !rest.empty()) {
    Node* leaf = add_node(last, last ? key_under(last, rest[0]) : key_under(pool.salt, rest[0]), rest);
    if (leaf) last = leaf;
  }

  for (Node* node = last; node; node = node->parent) {
    if (node->active++ == 0) idle_.erase(node->place);
    Visit* visit = node->visit_of(source->id);
    if (visit == nullptr) {
      bytes_ -= size_of(*node);
      std::erase_if(node->visits, [](const Visit& old) { return old.source->gone && old.active == 0; });
      visit = &*node->visits.insert(place_of(*node, source->id), {source, source->id});
      bytes_ += size_of(*node);
    }
    if (visit->active++ == 0) source->own.decode_blocks += node->hashes.size();
    ++visit->pending;
    visit->ends_prompt |= node == last;
    visit->announced_blocks = source->announced_blocks;
    visit->removed_blocks = source->vitals.removed_blocks;
  }
  evict();
  return last;
}

void History::end_prefill(Node* last, const SourceStats& source, std::optional<Time> served) {
  for (Node* node = last; node; node = node->parent) {
    Visit& visit = *place_of(*node, source.id);
    --visit.pending;
    mark_served(*node, visit, served);
  }
}

void History::end(Node* last, SourceStats& source, std::optional<Time> served) {
  for (Node* node = last; node; node = node->parent) {
    const auto visit = place_of(*node, source.id);
    mark_served(*node, *visit, served);
    if (--visit->active == 0) {
      source.own.decode_blocks -= node->hashes.size();
      if (!visit->served) node->visits.erase(visit);
    }
    if (--node->active == 0) node->place = idle_.insert(idle_.end(), node);
  }
  evict();
}

/// Null in the unlikely case that two nodes have one key.
Node* History::add_node(Node* parent, std::uint64_t key, std::span<const LocalHash> hashes) {
  const auto [entry, added] = nodes_.try_emplace(key);
  if (!added) return nullptr;
  entry->second = std::make_unique<Node>(Node{.parent = parent, .key = key, .hashes = {hashes.begin(), hashes.end()}});
  Node* node = entry->second.get();
  node->place = idle_.insert(idle_.end(), node);
  bytes_ += size_of(*node);
  return node;
}

/// Moves the first blocks into a new parent, and returns that. `node` still ends where it did, so its children and the
/// requests that end there need no change.
Node* History::split(Node& node, std::size_t head_blocks) {
  auto made = std::make_unique<Node>();
  Node* head = made.get();
  const auto [entry, added] = nodes_.try_emplace(key_under(head, node.hashes[head_blocks]));
  if (!added) return nullptr;
  entry->second = std::exchange(nodes_.at(node.key), std::move(made));

  bytes_ -= size_of(node);
  const auto middle = node.hashes.begin() + static_cast<std::ptrdiff_t>(head_blocks);
  *head = {.parent = std::exchange(node.parent, head),
           .key = std::exchange(node.key, entry->first),
           .hashes = {node.hashes.begin(), middle},
           .visits = node.visits,
           .last_served_by = node.last_served_by,
           .active = node.active,
           .served = node.served};
  for (Visit& visit : head->visits) visit.ends_prompt = false;
  node.hashes = std::vector<LocalHash>(middle, node.hashes.end());
  if (head->active == 0) head->place = idle_.insert(std::next(node.place), head);
  bytes_ += size_of(node) + size_of(*head);
  return head;
}

void History::evict() {
  while (bytes_ > max_bytes_ && !idle_.empty()) {
    const Node* oldest = idle_.front();
    idle_.pop_front();
    bytes_ -= size_of(*oldest);
    nodes_.erase(std::uint64_t{oldest->key});
  }
}

}  // namespace kvatlas::routing
