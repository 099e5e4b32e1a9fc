#include "routing/tokens/remembered_prompt.hpp"

#include <algorithm>

#include "routing/select/traffic_trace.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t hashes_per_chunk = 256;
/// An edit removes at most the tokens that open the assistant's turn, and perhaps a stub before them.
constexpr std::size_t editable_tokens = 96;
/// For the allocator's and shared_ptr's own records.
constexpr std::size_t overhead_bytes = 64;

std::size_t round_down(std::size_t count, std::size_t unit) { return count / unit * unit; }

/// The first token that is needed to hash a prompt anew from `position` on.
std::size_t first_needed(std::size_t position, const Hashing& hashing) {
  std::size_t first = hashing.is_traced ? round_down(position, tokens_per_trace_id) : position;
  for (const BlockForm form : hashing.forms) first = std::min(first, form.blocks_in(position) * form.size);
  return round_down(first, hashing.forms.front().size);
}

/// The hashes for the `index`th block form.
auto& hashes_of(auto& prompt, std::size_t index) {
  return index == 0 ? prompt.hashes : prompt.other_forms[index - 1].hashes;
}

Prompt prompt_without_blocks(const Hashing& hashing) {
  Prompt prompt{.block_size = hashing.forms.front().size,
                .seed = hashing.seed,
                .block_size_is_guess = hashing.block_size_is_guess};
  for (const BlockForm form : std::span(hashing.forms).subspan(1)) prompt.other_forms.push_back({form});
  return prompt;
}

}  // namespace

HashedPrompt::HashedPrompt(EngineTokens whole, const Hashing& hashing)
    : tokens(std::move(whole.tokens)), prompt(prompt_without_blocks(hashing)) {
  prompt.images = std::move(whole.images);
  complete(hashing);
}

void HashedPrompt::complete(const Hashing& hashing) {
  // The reader made room for one-digit ids, and the tokens are kept all through the prefill.
  if (tokens.size() < tokens.capacity() / 2) tokens.shrink_to_fit();
  prompt.tokens = tokens;
  prompt.length = prompt.first_token + static_cast<std::uint32_t>(tokens.size());
  for (std::size_t i = 0; i < hashing.forms.size(); ++i) {
    std::vector<LocalHash>& hashes = hashes_of(prompt, i);
    const auto rest = hash_blocks_from(prompt, hashes.size(), hashing.forms[i], hashing.seed);
    hashes.reserve(hashes.size() + rest.size());
    hashes.insert(hashes.end(), rest.begin(), rest.end());
  }
}

struct RememberedPrompt::Chunk {
  Chunk(std::span<const LocalHash> part, std::atomic<std::size_t>& total_bytes)
      : hashes(part.begin(), part.end()), charge(total_bytes, sizeof(Chunk) + part.size_bytes() + overhead_bytes) {}

  std::vector<LocalHash> hashes;
  Charge charge;
};

RememberedPrompt::Chunks RememberedPrompt::split(std::span<const LocalHash> hashes, const Chunks* earlier,
                                                 std::atomic<std::size_t>& total_bytes) {
  Chunks chunks;
  chunks.reserve(hashes.size() / hashes_per_chunk + 1);
  for (std::size_t i = 0; !hashes.empty(); ++i) {
    const auto part = hashes.first(std::min(hashes.size(), hashes_per_chunk));
    const bool is_shared = earlier != nullptr && i < earlier->size() && std::ranges::equal((*earlier)[i]->hashes, part);
    chunks.push_back(is_shared ? (*earlier)[i] : std::make_shared<const Chunk>(part, total_bytes));
    hashes = hashes.subspan(part.size());
  }
  return chunks;
}

std::vector<LocalHash> RememberedPrompt::join(const Chunks& chunks, std::size_t count) {
  std::vector<LocalHash> hashes;
  hashes.reserve(chunks.size() * hashes_per_chunk);
  for (const auto& chunk : chunks) hashes.insert(hashes.end(), chunk->hashes.begin(), chunk->hashes.end());
  hashes.resize(std::min(count, hashes.size()));
  return hashes;
}

RememberedPrompt::RememberedPrompt(const Prompt& prompt, const Hashing& hashing, const RememberedPrompt* earlier,
                                   std::atomic<std::size_t>& total_bytes) {
  std::size_t bytes = sizeof(RememberedPrompt) + 4 * overhead_bytes;
  for (std::size_t i = 0; i < hashing.forms.size(); ++i) {
    hashes_.push_back(split(hashes_of(prompt, i), earlier != nullptr ? &earlier->hashes_[i] : nullptr, total_bytes));
    bytes += std::span(hashes_.back()).size_bytes();
  }
  const std::size_t editable_from = prompt.length - std::min<std::size_t>(prompt.length, editable_tokens);
  first_token_ = std::max(prompt.first_token, static_cast<std::uint32_t>(first_needed(editable_from, hashing)));
  const auto last = prompt.tokens.subspan(first_token_ - prompt.first_token);
  last_tokens_.assign(last.begin(), last.end());
  std::ranges::copy_if(prompt.images, std::back_inserter(images_),
                       [this](const Image& image) { return image.end() > first_token_; });
  if (hashing.is_traced) trace_links_ = trace_links(prompt, hashing.model);
  charge_.emplace(total_bytes,
                  bytes + last.size_bytes() + std::span(images_).size_bytes() + std::span(trace_links_).size_bytes());
}

std::optional<HashedPrompt> RememberedPrompt::edited(const Edit& edit, const Hashing& hashing) const {
  if (edit.removed > last_tokens_.size()) return std::nullopt;
  const auto kept = std::span(last_tokens_).first(last_tokens_.size() - edit.removed);
  const auto cut = static_cast<std::uint32_t>(first_token_ + kept.size());
  if (first_needed(cut, hashing) < first_token_) return std::nullopt;

  HashedPrompt result;
  result.tokens.reserve(kept.size() + edit.added.tokens.size());
  result.tokens.assign(kept.begin(), kept.end());
  result.tokens.insert(result.tokens.end(), edit.added.tokens.begin(), edit.added.tokens.end());
  Prompt& prompt = result.prompt = prompt_without_blocks(hashing);
  prompt.first_token = first_token_;
  prompt.images = images_;
  for (const Image& image : edit.added.images) prompt.images.push_back({image.hash, cut + image.offset, image.length});
  for (std::size_t i = 0; i < hashes_.size(); ++i)
    hashes_of(prompt, i) = join(hashes_[i], hashing.forms[i].blocks_in(cut));
  if (hashing.is_traced) {
    prompt.trace_links.assign(trace_links_.begin(), trace_links_.begin() + cut / tokens_per_trace_id);
  }
  result.complete(hashing);
  return result;
}

std::optional<std::size_t> RememberedPrompt::first_difference(const Prompt& whole) const {
  const std::vector<LocalHash> hashes = join(hashes_.front(), SIZE_MAX);
  const auto equal_blocks = std::ranges::mismatch(hashes, whole.hashes).in1 - hashes.begin();
  if (hashes == whole.hashes && whole.length >= first_token_ &&
      std::ranges::equal(last_tokens_, whole.tokens.subspan(first_token_))) {
    return std::nullopt;
  }
  return static_cast<std::size_t>(equal_blocks) * whole.block_size;
}

}  // namespace kvatlas
