#include <kvatlas/blockmgr/slot.hpp>

#include "events/block_hashing.hpp"
#include "request_blocks.hpp"

#include <fmt/core.h>

namespace kvatlas {

class Slot::Impl {
 public:
  Impl(std::shared_ptr<blockmgr::Cache> cache, Priority priority) : blocks(std::move(cache), priority) {}

  void append(std::span<const Token> tokens) {
    const std::uint32_t block_size = blocks.block_size();
    token_count += tokens.size();
    if (!partial.empty() || tokens.size() < block_size) {
      const auto filling = tokens.first(std::min(tokens.size(), block_size - partial.size()));
      partial.insert(partial.end(), filling.begin(), filling.end());
      if (partial.size() < block_size) return;
      hash_whole_blocks(partial);
      tokens = tokens.subspan(filling.size());
    }
    hash_whole_blocks(tokens);
    const auto rest = tokens.last(tokens.size() % block_size);
    partial.assign(rest.begin(), rest.end());
  }

  blockmgr::RequestBlocks blocks;
  blockmgr::Chain chain;
  /// Absent if the caller hashes for itself.
  std::optional<HashSeed> seed;
  Seal scope;
  std::size_t token_count = 0;
  /// The tokens after the last whole block.
  std::vector<Token> partial;
  std::size_t prompt_tokens = 0;
  std::vector<Token> prompt_partial;

 private:
  void hash_whole_blocks(std::span<const Token> tokens) {
    const std::size_t count = tokens.size() / blocks.block_size();
    if (count == 0) return;
    chain.locals.resize(chain.size() + count);
    hash_blocks(tokens.data(), blocks.block_size(), *seed, std::span(chain.locals).last(count));
    chain.hash_new_locals();
    for (std::size_t i = 0; blocks.has_peers() && i < count; ++i) {
      const auto block = tokens.subspan(i * blocks.block_size(), blocks.block_size());
      chain.seals.push_back(seal_block(chain.seals.empty() ? scope : chain.seals.back(), block, *seed));
    }
  }
};

Slot BlockManager::open(std::span<const Token> prompt, const SlotOptions& options) {
  auto slot = std::make_unique<Slot::Impl>(cache_, options.priority);
  slot->seed = options.seed;
  slot->scope = options.scope;
  slot->append(prompt);
  slot->prompt_tokens = prompt.size();
  slot->prompt_partial = slot->partial;
  return Slot(std::move(slot));
}

Slot BlockManager::open(std::span<const LocalHash> blocks, std::size_t prompt_tokens, Priority priority) {
  auto slot = std::make_unique<Slot::Impl>(cache_, priority);
  slot->chain.append(blocks);
  slot->token_count = slot->prompt_tokens = prompt_tokens;
  return Slot(std::move(slot));
}

Slot::Slot(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
Slot::Slot(Slot&& other) noexcept = default;
Slot& Slot::operator=(Slot&& other) noexcept = default;
Slot::~Slot() = default;

CacheHit Slot::match() {
  const std::size_t reusable_tokens = std::max<std::size_t>(impl_->token_count, 1) - 1;
  return impl_->blocks.match(impl_->chain, std::min(impl_->chain.size(), reusable_tokens / impl_->blocks.block_size()));
}

bool Slot::fetching() const { return impl_->blocks.fetching(impl_->chain); }
bool Slot::loading() const { return !wait_for({}); }

CacheHit Slot::wait() { return impl_->blocks.wait(impl_->chain); }

bool Slot::wait_for(std::chrono::milliseconds timeout) const { return impl_->blocks.wait_for(impl_->chain, timeout); }

bool Slot::allocate(std::size_t tokens) {
  wait();
  const std::uint32_t block_size = impl_->blocks.block_size();
  if (tokens <= block_ids().size() * block_size) return true;
  return impl_->blocks.allocate((tokens - 1) / block_size + 1);
}

void Slot::append(std::span<const Token> tokens) {
  if (!impl_->seed) throw std::logic_error("a slot that was opened with hashes cannot take tokens");
  impl_->append(tokens);
}

void Slot::commit(std::size_t tokens) {
  wait();
  const std::uint32_t block_size = impl_->blocks.block_size();
  if (tokens > block_ids().size() * block_size) {
    throw std::invalid_argument(fmt::format("cannot commit {} tokens: the slot has room for {}; call allocate() first",
                                            tokens, block_ids().size() * block_size));
  }
  impl_->blocks.commit(impl_->chain, std::min(impl_->chain.size(), tokens / block_size));
}

void Slot::preempt() { impl_->blocks.release(); }

void Slot::reset() {
  preempt();
  if (!impl_->seed) return;
  impl_->token_count = impl_->prompt_tokens;
  impl_->chain.truncate(impl_->prompt_tokens / impl_->blocks.block_size());
  impl_->partial = impl_->prompt_partial;
}

void Slot::free() {
  impl_->prompt_tokens = impl_->token_count = 0;
  impl_->prompt_partial.clear();
  reset();
  impl_->chain.truncate(0);
}

std::span<const BlockId> Slot::block_ids() const { return impl_->blocks.ids(); }
std::span<const SequenceHash> Slot::hashes() const { return impl_->chain.hashes; }
std::size_t Slot::token_count() const { return impl_->token_count; }

}  // namespace kvatlas
