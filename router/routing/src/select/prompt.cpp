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

std::vector<Overlap> find_overlaps(const Pool& pool, const Prompt& prompt) {
  if (prompt.text_only) return {};
  if (!pool.hashes_alike() && !prompt.tokens.empty()) return pool.match(prompt.tokens, prompt.seed);
  return pool.match(prompt.hashes);
}

}  // namespace

Prompt token_prompt(const Pool& pool, std::span<const Token> tokens, HashSeed seed) {
  const std::uint32_t block_size = smallest_block_size(pool);
  const auto hashed = tokens.first(std::min(tokens.size(), max_prompt_blocks * block_size));
  return {.hashes = local_hashes(hashed, block_size, seed),
          .block_size = block_size,
          .length = saturated(tokens.size()),
          .tokens = tokens,
          .seed = seed,
          .block_size_is_guess = pool.block_sizes().empty()};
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
    Candidate candidate{.id = source->id(), .key = &source->key(), .source = source.get(), .vitals = source->vitals()};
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
    candidates.push_back(candidate);
  }
  return candidates;
}

}  // namespace kvatlas
