#include "events/learning/cache_learner.hpp"

#include <kvatlas/events/resume_point.hpp>

#include <algorithm>

namespace kvatlas {
namespace {

using Request = PromptMatcher::Request;

/// The orphans that lead to the request's last block, first to last. Empty if they are not the end of its prompt.
std::vector<Orphans::Block> orphan_chain(const Request& request, const Orphans& orphans, bool unsalted) {
  std::vector<Orphans::Block> chain;
  std::size_t position = request.prompt.hashes.size();
  for (const auto* orphan = orphans.find(*request.name); orphan != nullptr; orphan = orphans.find(orphan->parent)) {
    if (--position == 0) return {};  // a prompt's first block has no parent
    const std::optional<LocalHash> hash = request.hash_at(position, unsalted);
    if (!hash) break;
    if (hash != orphan->block.local) return {};
    chain.push_back(*orphan);
  }
  std::ranges::reverse(chain);
  return chain;
}

/// In a repetitive prompt, the same blocks may also stand at an earlier place.
bool ends_uniquely(std::span<const LocalHash> hashes, std::size_t count) {
  const auto end = hashes.last(count);
  return std::search(hashes.begin(), hashes.end(), std::boyer_moore_searcher(end.begin(), end.end())) == end.begin();
}

std::optional<std::size_t> cached_blocks(const Request& request) {
  if (!request.end || !request.end->cached_tokens) return std::nullopt;
  return *request.end->cached_tokens / request.prompt.block_size;
}

}  // namespace

/// Orphans that are the end of one prompt, and can stand nowhere else in it.
struct CacheLearner::Evidence {
  const Request* request;
  std::vector<Orphans::Block> chain;
  bool lacks_salt;

  static std::optional<Evidence> find(const Request& request, const Orphans& orphans) {
    const Orphans::Block* const last = orphans.find(*request.name);
    if (last == nullptr) return std::nullopt;  // its prefix was known already
    const std::span<const LocalHash> hashes = request.prompt.hashes;
    const bool lacks_salt = last->block.local != hashes.back();
    std::vector<Orphans::Block> chain = orphan_chain(request, orphans, lacks_salt);
    if (chain.empty() || !ends_uniquely(hashes, chain.size())) return std::nullopt;
    // What the engine did not announce, it must have found in its cache.
    const std::size_t unannounced = hashes.size() - chain.size();
    if (cached_blocks(request).value_or(unannounced) < unannounced) return std::nullopt;
    return Evidence{&request, std::move(chain), lacks_salt};
  }
};

class CacheLearner::Observer final : public EventSink {
 public:
  Observer(CacheLearner& learner, Time now) : learner_(learner), now_(now) {}

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    if (!blocks.empty() && blocks.back().local == resume_hash) blocks = blocks.first(blocks.size() - 1);
    if (tier != Tier::device || blocks.empty()) return;
    learner_.matcher_.stored(parent.has_value(), blocks, now_);
    // Stores that continue one chain arrive as one, so any of the blocks may be the end of an inferred prefix.
    for (std::size_t at = 0; at < blocks.size() && learner_.inferred_.size() > 0; parent = blocks[at++].name) {
      learner_.inferred_.stored(parent, blocks[at].name);
    }
  }
  void stored_by_name(Tier /*tier*/, std::span<const BlockName> /*names*/) override {}
  void removed(Tier tier, std::span<const BlockName> names) override { learner_.inferred_.removed(tier, names); }
  // A stream clears the cache when it has lost events.
  void cleared() override {
    learner_.matcher_.events_lost(now_);
    learner_.inferred_.cleared();
  }
  void cleared_tier(Tier tier) override {
    if (tier == Tier::device) cleared();
  }

 private:
  CacheLearner& learner_;
  Time now_;
};

CacheLearner::CacheLearner(NormaliserState& normaliser)
    : normaliser_(normaliser),
      inferred_([&normaliser](BlockName dropped) { normaliser.keyed_blocks.erase(dropped); }) {}

void CacheLearner::take_reports(PromptInbox& prompts) {
  matcher_.set_report_lag(prompts.lag());
  for (auto& [arrived, report] : prompts.take()) {
    if (auto* const sent = std::get_if<PromptSent>(&report)) {
      matcher_.sent(std::move(*sent), arrived);
    } else {
      take_in(std::get<PromptEnded>(report), arrived);
    }
  }
}

void CacheLearner::take_in(const PromptEnded& end, Time now) {
  for (const Request* request : matcher_.ended(end, now)) {
    const PromptSent& prompt = request->prompt;
    // An engine always computes a prompt's last token, and with it that token's block.
    const std::size_t could_hit = std::min<std::size_t>((prompt.tokens - 1) / prompt.block_size, prompt.hashes.size());
    if (const std::size_t hit = cached_blocks(*request).value_or(could_hit); hit < could_hit) {
      inferred_.missed(std::span(prompt.hashes).first(hit + 1), request->sent, request->name);
    }
  }
}

void CacheLearner::learn(const EventBatch& events, Time now, const EditCache& edit) {
  matcher_.expire(now);
  Observer observer(*this, now);
  events.play(observer);
  if (!matcher_.has_news() && !inferred_.has_changes() && restored_.empty()) return;

  edit([&](Resolver& cache) {
    for (const BlockName evidence : matcher_.take_revoked()) inferred_.doubt_evidence(evidence);
    inferred_.update(cache);
    for (const Inference& inference : std::exchange(restored_, {})) {
      const bool has_children = std::ranges::any_of(inference.children, std::bind_front(&Resolver::knows, &cache));
      if (has_children) inferred_.add(inference, std::nullopt, cache, now);
    }
    // One inference may drop the orphans of another, so all are read first.
    std::vector<Evidence> found;
    for (const Request* request : matcher_.take_matched()) {
      if (auto evidence = Evidence::find(*request, cache.orphans())) found.push_back(std::move(*evidence));
    }
    for (const Evidence& evidence : found) infer_from(evidence, cache, now);
    inferred_.update(cache);
  });
}

void CacheLearner::infer_from(const Evidence& evidence, Resolver& cache, Time now) {
  const PromptSent& prompt = evidence.request->prompt;
  const Orphans::Block& first = evidence.chain.front();
  if (!cache.knows(first.parent)) {
    // What waits for a salted prefix was hashed without the salt, and only a prompt's own blocks can be hashed again.
    // The others will be learnt from their own next prompts.
    if (evidence.lacks_salt) cache.drop_orphans_from(first.parent);
    const auto prefix = std::span(prompt.hashes).first(prompt.hashes.size() - evidence.chain.size());
    inferred_.add({{prefix.begin(), prefix.end()}, first.parent, cache.orphans().children_of(first.parent)},
                  evidence.request->name, cache, now);
  }
  if (evidence.lacks_salt && cache.knows(first.parent)) store_with_salt(evidence.chain, prompt, cache);
}

// Stores the prompt's last blocks under their true hashes, and has the normaliser hash their children likewise.
void CacheLearner::store_with_salt(std::span<const Orphans::Block> chain, const PromptSent& prompt, Resolver& cache) {
  const auto hashes = std::span(prompt.hashes).last(chain.size());
  normaliser_.keyed_blocks[chain.front().parent] = {prompt.seed, {1, 0, 0}};
  inferred_.stored(chain.front().parent, chain.front().block.name);
  for (std::size_t at = 0; at < chain.size(); ++at) {
    const Orphans::Block& orphan = chain[at];
    const StoredBlock block{orphan.block.name, hashes[at]};
    if (cache.knows(block.name)) continue;  // another prompt shares it
    normaliser_.keyed_blocks[block.name] = {prompt.seed, orphan.copies};
    for (std::size_t tier = 0; tier < tier_count; ++tier) {
      for (std::uint32_t copy = 0; copy < orphan.copies[tier]; ++copy) {
        cache.stored(static_cast<Tier>(tier), orphan.parent, {&block, 1});
      }
    }
  }
}

}  // namespace kvatlas
