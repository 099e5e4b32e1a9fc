#include "routing/select/prompt.hpp"

#include <algorithm>
#include <limits>

#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

/// For text, and for pools whose sources have not said what theirs is.
constexpr std::uint32_t usual_block_size = 16;
constexpr std::size_t text_bytes_per_token = 4;

std::uint32_t smallest_block_size(const Pool& pool) {
  return pool.block_sizes().empty() ? usual_block_size : std::ranges::min(pool.block_sizes());
}

std::uint32_t saturated(std::uint64_t count) {
  return static_cast<std::uint32_t>(std::min<std::uint64_t>(count, std::numeric_limits<std::uint32_t>::max()));
}

// An engine always computes a prompt's last token. With resume points the hit may then be far shorter, and not just by
// one block, so the lookup has to leave that block out.
std::span<const LocalHash> usable(const Pool& pool, const Prompt& prompt, std::uint32_t block_size,
                                  std::span<const LocalHash> hashes) {
  const bool ends_with_block = !hashes.empty() && hashes.size() * block_size == prompt.length;
  return pool.needs_resume_points() && ends_with_block ? hashes.first(hashes.size() - 1) : hashes;
}

std::vector<Overlap> match_each_form(const Pool& pool, const Prompt& prompt) {
  std::vector<Overlap> overlaps;
  const auto match = [&](std::uint32_t block_size, std::span<const LocalHash> hashes) {
    std::ranges::copy_if(pool.match(usable(pool, prompt, block_size, hashes)), std::back_inserter(overlaps),
                         [&](const Overlap& overlap) { return overlap.block_size == block_size; });
  };
  match(prompt.block_size, prompt.hashes);
  for (const BlockHashes& other : prompt.other_forms) match(other.form.size, other.hashes);
  const auto id_of = [](const Overlap& overlap) { return overlap.source->id(); };
  std::ranges::stable_sort(overlaps, {}, id_of);
  overlaps.erase(std::ranges::unique(overlaps, {}, id_of).begin(), overlaps.end());
  return overlaps;
}

std::vector<Overlap> find_overlaps(const Pool& pool, const Prompt& prompt) {
  if (prompt.text_only) return {};
  if (!prompt.other_forms.empty()) return match_each_form(pool, prompt);
  const bool tokens_suffice = !prompt.tokens.empty() && prompt.first_token == 0 && prompt.images.empty();
  if (!pool.hashes_alike() && tokens_suffice) {
    return pool.match(prompt.tokens.first(prompt.tokens.size() - (pool.needs_resume_points() ? 1 : 0)), prompt.seed);
  }
  return pool.match(usable(pool, prompt, prompt.block_size, prompt.hashes));
}

}  // namespace

std::vector<BlockForm> block_forms(const Pool& pool) {
  std::vector<BlockForm> forms;
  for (const std::uint32_t size : pool.block_sizes()) forms.push_back({size});
  if (forms.empty()) forms.push_back({usual_block_size});
  std::ranges::sort(forms, {}, &BlockForm::size);
  if (pool.lookahead_block_size() != 0) forms.push_back({pool.lookahead_block_size(), true});
  return forms;
}

std::vector<LocalHash> hash_blocks_from(const Prompt& prompt, std::size_t first_block, BlockForm form, HashSeed seed) {
  const std::uint32_t block_size = form.size;
  const std::size_t end_block = std::min(form.blocks_in(prompt.length), max_prompt_blocks);
  if (first_block >= end_block) return {};
  const auto tokens_of = [&](std::size_t block) {
    return prompt.tokens.subspan(block * block_size - prompt.first_token,
                                 form.looks_ahead ? block_size + 1 : block_size);
  };
  std::vector<LocalHash> hashes(end_block - first_block);
  if (form.looks_ahead) {
    for (std::size_t i = 0; i < hashes.size(); ++i) hashes[i] = local_hash(tokens_of(first_block + i), seed);
  } else {
    hash_blocks(tokens_of(first_block).data(), block_size, seed, hashes);
  }

  std::vector<std::uint64_t> keys;
  auto image = prompt.images.begin();
  for (std::size_t block = first_block; block < end_block && image != prompt.images.end(); ++block) {
    while (image != prompt.images.end() && image->end() <= block * block_size) ++image;
    keys.clear();
    for (auto each = image; each != prompt.images.end() && each->offset < (block + 1) * block_size; ++each) {
      keys.push_back(each->hash);
    }
    if (!keys.empty()) hashes[block - first_block] = local_hash(tokens_of(block), seed, keys);
  }
  return hashes;
}

std::vector<LocalHash> hashes_for(const Prompt& prompt, std::uint32_t block_size) {
  if (block_size == prompt.block_size) return prompt.hashes;
  const auto other = std::ranges::find(prompt.other_forms, BlockForm{block_size}, &BlockHashes::form);
  if (other != prompt.other_forms.end()) return other->hashes;
  if (prompt.tokens.size() != prompt.length) return {};
  return hash_blocks_from(prompt, 0, {block_size}, prompt.seed);
}

Prompt token_prompt(const Pool& pool, std::span<const Token> tokens, HashSeed seed, std::span<const Image> images) {
  Prompt prompt{.block_size = smallest_block_size(pool),
                .length = saturated(tokens.size()),
                .tokens = tokens,
                .seed = seed,
                .block_size_is_guess = pool.block_sizes().empty(),
                .images = {images.begin(), images.end()}};
  prompt.hashes = hash_blocks_from(prompt, 0, {prompt.block_size}, seed);
  if (images.empty()) return prompt;
  for (const BlockForm form : block_forms(pool)) {
    if (form != BlockForm{prompt.block_size})
      prompt.other_forms.push_back({form, hash_blocks_from(prompt, 0, form, seed)});
  }
  return prompt;
}

Prompt hash_prompt(const Pool& pool, std::vector<LocalHash> hashes, std::uint32_t length) {
  const std::uint32_t block_size = smallest_block_size(pool);
  if (length == 0) length = saturated(std::uint64_t{block_size} * hashes.size());
  hashes.resize(std::min<std::size_t>(hashes.size(), length / block_size));
  return {.hashes = std::move(hashes), .block_size = block_size, .length = length};
}

Prompt text_prompt(std::string_view text, HashSeed seed) {
  constexpr std::size_t block_bytes = usual_block_size * text_bytes_per_token;
  Prompt prompt{.block_size = usual_block_size,
                .length = saturated((text.size() + text_bytes_per_token - 1) / text_bytes_per_token),
                .text_only = true,
                .seed = seed};
  prompt.hashes.reserve(text.size() / block_bytes);
  for (; text.size() >= block_bytes; text.remove_prefix(block_bytes)) {
    prompt.hashes.push_back(LocalHash{hash_bytes(text.substr(0, block_bytes), ~static_cast<std::uint64_t>(seed))});
  }
  return prompt;
}

std::vector<Candidate> find_candidates(const Pool& pool, const Prompt& prompt) {
  const std::vector<Overlap> overlaps = find_overlaps(pool, prompt);
  auto overlap = overlaps.begin();
  std::vector<Candidate> candidates;
  candidates.reserve(pool.sources().size());
  for (const auto& source : pool.sources()) {
    Candidate& candidate = candidates.emplace_back(source->id(), &source->key(), source.get(), source->vitals());
    if (std::ranges::max(candidate.vitals.blocks) == 0) {
      const SourceCounts counts = source->counts();
      if (std::ranges::max(counts.blocks) == 0) candidate.emptied_after_blocks = counts.stored_blocks;
    }
    if (overlap != overlaps.end() && overlap->source == source.get()) {
      const std::uint64_t block_size = overlap->block_size;
      candidate.device_tokens = saturated(overlap->device * block_size);
      candidate.host_tokens = saturated(overlap->host * block_size);
      candidate.disk_tokens = saturated(overlap->disk * block_size);
      ++overlap;
    }
  }
  return candidates;
}

}  // namespace kvatlas
