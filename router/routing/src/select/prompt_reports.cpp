#include "prompt_reports.hpp"

#include <algorithm>

namespace kvatlas::routing {
namespace {

/// An engine reveals its block size with its first store, which may be this prompt's. Until then the prompt is reported
/// for each power of two up to this size, if it comes to no more than so many blocks.
constexpr std::uint32_t largest_guessed_size = 512;
constexpr std::size_t max_guessed_blocks = 16384;

}  // namespace

PromptReporter::PromptReporter(const Candidate& winner, const Prompt& prompt, std::uint64_t id) : id_(id) {
  if (!prompt.text_only) listener_ = winner.source->prompt_listener();
}

void PromptReporter::sent(const Candidate& winner, const Prompt& prompt) const {
  if (!listener_) return;
  if (winner.vitals.block_size != 0) return send(winner, prompt, winner.vitals.block_size);
  for (std::uint32_t size = 1; size <= largest_guessed_size; size *= 2) {
    if (prompt.length / size <= max_guessed_blocks) send(winner, prompt, size);
  }
}

void PromptReporter::send(const Candidate& winner, const Prompt& prompt, std::uint32_t block_size) const {
  const std::size_t blocks = prompt.length / block_size;
  if (blocks == 0 || blocks > PromptSent::max_blocks) return;
  PromptSent report{id_, block_size, prompt.length, winner.device_tokens / block_size, prompt.seed};
  report.hashes = hashes_for(prompt, block_size);
  if (report.hashes.size() != blocks) return;  // it came as hashes, of another size or of only a part
  if (prompt.seed != prompt.unsalted_seed && !prompt.tokens.empty()) {
    const std::size_t first_with_tokens = (std::size_t{prompt.first_token} + block_size - 1) / block_size;
    const std::size_t first = std::max(first_with_tokens, blocks - std::min(blocks, PromptSent::max_blocks - blocks));
    report.unsalted_tail = hash_blocks_from(prompt, first, {block_size}, prompt.unsalted_seed);
  }
  (*listener_)(std::move(report));
}

void PromptReporter::ended(bool served, std::optional<std::uint32_t> cached_tokens) const {
  if (listener_) (*listener_)(PromptEnded{id_, served, cached_tokens});
}

}  // namespace kvatlas::routing
