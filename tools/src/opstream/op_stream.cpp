#include "tools/opstream/op_stream.hpp"

#include <kvatlas/events/hashing.hpp>

#include <algorithm>
#include <list>
#include <random>

#include "events/flat_map.hpp"

namespace kvatlas {
namespace {

constexpr std::uint32_t step_tokens = 8192;

// A request lets its blocks go tail first, so a cache never has a block without its parent.
class LruCache {
 public:
  std::size_t size() const { return places_.size(); }

  std::uint32_t prefix(std::span<const BlockName> names) const {
    const auto held = [&](BlockName name) { return places_.contains(name); };
    if (names.empty() || !held(names.front())) return 0;
    return static_cast<std::uint32_t>(std::ranges::partition_point(names, held) - names.begin());
  }

  /// Makes the chain the most recently used, adding what is missing.
  void use(std::span<const BlockName> names) {
    for (auto name = names.rbegin(); name != names.rend(); ++name) {
      auto [place, is_new] = places_.try_emplace(*name);
      if (is_new) {
        place.value() = oldest_first_.insert(oldest_first_.end(), *name);
      } else {
        oldest_first_.splice(oldest_first_.end(), oldest_first_, place->second);
      }
    }
  }

  BlockName evict() {
    const BlockName name = oldest_first_.front();
    oldest_first_.pop_front();
    places_.erase(name);
    return name;
  }

 private:
  std::list<BlockName> oldest_first_;
  FlatMap<BlockName, std::list<BlockName>::iterator> places_;
};

class Fleet {
 public:
  explicit Fleet(const FleetShape& shape) : shape_(shape), caches_(shape.workers), served_(shape.workers) {}

  void play(const TraceRequest& request, const std::function<void(const PlayedRequest&)>& visit) {
    const std::size_t prompt_blocks = request.input_length / shape_.block_size;
    const std::vector<LocalHash> locals = hash_with_output(request);
    // Dynamo's positional index works only where names are these very hashes. To the others any name is the same.
    std::vector<BlockName> names;
    for (const SequenceHash hash : sequence_hashes(locals)) names.push_back(name_of(hash));

    std::vector<std::uint32_t> expected;
    for (const LruCache& cache : caches_) expected.push_back(cache.prefix(std::span(names).first(prompt_blocks)));
    const std::uint32_t worker = place(expected);

    LruCache& cache = caches_[worker];
    names.resize(std::min<std::size_t>(names.size(), shape_.cache_blocks));
    std::size_t done = cache.prefix(names);
    cache.use(std::span(names).first(done));
    std::vector<EngineStep> steps;
    for (std::size_t added = 0; done < names.size();) {
      const std::size_t chunk = std::max<std::size_t>(1, step_tokens / shape_.block_size);
      const std::size_t count = done < prompt_blocks ? std::min({chunk, prompt_blocks - done, names.size() - done}) : 1;
      EngineStep& step = steps.emplace_back();
      added += count;
      while (cache.size() + added > shape_.cache_blocks) step.removed.push_back(cache.evict());
      if (done > 0) step.parent = names[done - 1];
      step.tokens = tokens_at(done * shape_.block_size, count * shape_.block_size);
      for (const std::size_t end = done + count; done < end; ++done) step.stored.push_back({names[done], locals[done]});
    }
    cache.use(names);
    visit({tokens_at(0, request.input_length), std::span(locals).first(prompt_blocks), expected, worker, steps});
  }

  std::uint64_t held_blocks() const {
    std::uint64_t blocks = 0;
    for (const LruCache& cache : caches_) blocks += cache.size();
    return blocks;
  }

 private:
  /// The output is random, so a conversation's next turn branches off where this prompt ends.
  std::vector<LocalHash> hash_with_output(const TraceRequest& request) {
    const std::size_t length = request.input_length + std::max(request.output_length, 1U) - 1;
    if (shape_.with_tokens) {
      fill_tokens(request, tokens_);
      while (tokens_.size() < length) tokens_.push_back(random_() % 32000);
      return local_hashes(tokens_, shape_.block_size);
    }
    std::vector<LocalHash> locals = block_hashes(request, shape_.block_size);
    locals.resize(request.input_length / shape_.block_size);
    while (locals.size() < length / shape_.block_size) locals.push_back(LocalHash{random_()});
    return locals;
  }

  std::span<const Token> tokens_at(std::size_t first, std::size_t count) const {
    return shape_.with_tokens ? std::span(tokens_).subspan(first, count) : std::span<const Token>();
  }

  std::uint32_t place(const std::vector<std::uint32_t>& matches) {
    auto best = static_cast<std::uint32_t>(random_() % shape_.workers);
    if (shape_.prefix_aware) {
      best = static_cast<std::uint32_t>(std::ranges::min_element(served_) - served_.begin());
      const std::uint64_t least = served_[best];
      for (std::uint32_t worker = 0; worker < shape_.workers; ++worker) {
        const bool better = std::pair(matches[worker], served_[best]) > std::pair(matches[best], served_[worker]);
        if (better && served_[worker] <= least + least / 4 + 8) best = worker;
      }
    }
    ++served_[best];
    return best;
  }

  FleetShape shape_;
  std::mt19937_64 random_{1};
  std::vector<LruCache> caches_;
  std::vector<std::uint64_t> served_;
  std::vector<Token> tokens_;
};

}  // namespace

std::uint64_t play_requests(const Trace& trace, const FleetShape& shape,
                            const std::function<void(const PlayedRequest&)>& visit) {
  Fleet fleet(shape);
  for (const TraceRequest& original : trace) {
    for (std::uint64_t copy = 0; copy < shape.copies; ++copy) {
      TraceRequest request = original;
      for (std::uint64_t& id : request.hash_ids) id += copy << 48;
      fleet.play(request, visit);
    }
  }
  return fleet.held_blocks();
}

}  // namespace kvatlas
