// The selector's inputs: a request's prompt as block hashes, and the sources that could serve it with their matches.
// Hashing and lookups happen here, before the selector's lock is taken.
#pragma once

#include "indexer/catalog.hpp"
#include "routing/role.hpp"

namespace kvatlas {

/// A longer prompt is routed by this many of its first blocks. With blocks of one token, the hashes would otherwise
/// take twice the memory of the tokens.
inline constexpr std::size_t max_prompt_blocks = std::size_t{1} << 20;

/// The placeholder tokens of one image, sound or video. Its hash is part of each block that they reach into.
struct Image {
  std::uint64_t hash = 0;
  std::uint32_t offset = 0;
  std::uint32_t length = 0;

  std::size_t end() const { return std::size_t{offset} + length; }
};

/// One way in which sources cut a prompt into blocks.
struct BlockForm {
  std::uint32_t size = 0;
  /// Each block is hashed with the token after it, as Dynamo does for EAGLE.
  bool looks_ahead = false;

  std::size_t blocks_in(std::size_t tokens) const { return (looks_ahead && tokens > 0 ? tokens - 1 : tokens) / size; }
  friend bool operator==(const BlockForm&, const BlockForm&) = default;
};

struct BlockHashes {
  BlockForm form;
  std::vector<LocalHash> hashes;
};

/// A prompt as a chain of block hashes.
struct Prompt {
  std::vector<LocalHash> hashes;
  /// The tokens that each hash stands for.
  std::uint32_t block_size = 0;
  /// The whole length. It is an estimate if there are no tokens.
  std::uint32_t length = 0;
  /// The tokens could not be had, so the hashes are of text and only the history can match them.
  bool text_only = false;

  /// The tokens from `first_token` to the end. Empty unless it was made from tokens.
  /// Not owned: they must stay valid for as long as the prompt is used.
  std::span<const Token> tokens;
  HashSeed seed = HashSeed::plain;
  /// What the seed would be without the cache salt.
  HashSeed unsalted_seed = seed;
  /// No source of the pool has revealed its block size yet, so `block_size` is a guess.
  bool block_size_is_guess = false;
  /// A multiple of `block_size`. It is 0 unless the prompt continues a remembered one, of which only hashes are left.
  std::uint32_t first_token = 0;
  /// Those that reach into `tokens`, in their order. Offsets count from the start of the whole prompt.
  std::vector<Image> images;

  // What the tokens would be needed for, if they cannot serve because some are missing or stand for images.
  /// The hashes in the pool's other block_forms().
  std::vector<BlockHashes> other_forms;
  /// The first of the prompt's trace_links() (traffic_trace.hpp), at least up to `first_token`.
  std::vector<std::uint64_t> trace_links;
};

/// The forms in which the pool's sources may hold a prompt. The first is that of Prompt::hashes.
std::vector<BlockForm> block_forms(const Pool& pool);

Prompt token_prompt(const Pool& pool, std::span<const Token> tokens, HashSeed seed, std::span<const Image> images = {});

/// Hashes the prompt's whole blocks from `first_block` on, with their images. That block must lie within its `tokens`.
std::vector<LocalHash> hash_blocks_from(const Prompt& prompt, std::size_t first_block, BlockForm form, HashSeed seed);

/// The prompt's hashes for blocks of any size. They are empty if it has neither those nor all its tokens.
std::vector<LocalHash> hashes_for(const Prompt& prompt, std::uint32_t block_size);

/// From a client's local hashes. A `length` of 0 means just the whole blocks.
Prompt hash_prompt(const Pool& pool, std::vector<LocalHash> hashes, std::uint32_t length = 0);

/// `text` is any rendering of the request in which a later turn starts with the bytes of an earlier one.
/// A request that nothing is known of is a default Prompt, which is routed by load alone.
Prompt text_prompt(std::string_view text, HashSeed seed);

/// A source as it is considered for one request.
struct Candidate {
  SourceId id{};
  /// Valid while the pool is held.
  const SourceKey* key = nullptr;
  const CatalogSource* source = nullptr;
  /// Set `silent` too if the source's event feed is known to be cut. It is then routed from history.
  SourceVitals vitals;
  /// The index's match in tokens: device <= host <= disk.
  std::uint32_t device_tokens = 0;
  std::uint32_t host_tokens = 0;
  std::uint32_t disk_tokens = 0;
  /// Clear it for a source that must not get this request: unhealthy, drained, without the adapter, already tried.
  bool eligible = true;
  /// Why `eligible` was cleared, as a snake_case literal such as "drained". Request records show it.
  std::string_view ruled_out_because;
  /// It has just failed a request, so it gets only prompts of which it holds more than the others do.
  bool suspect = false;
  /// It takes requests, though perhaps not this one.
  bool in_service = true;
  Role role = Role::both;
  /// If it is chosen, a prefill worker will compute what it lacks.
  bool only_decodes = false;
  /// The size of its device cache as its server reports it; 0 if that is unknown.
  std::uint64_t reported_cache_tokens = 0;
  /// While its cache is empty, this is the number of blocks that it has ever stored, and otherwise 0. A larger value
  /// than before tells the selector that the cache was cleared or the worker restarted.
  std::uint64_t emptied_after_blocks = 0;
  /// How many of the pool's sources it stands for. The selector raises it when it samples a large pool.
  double weight = 1;
};

/// One eligible candidate for each of pool.sources(), in that order, with its match.
std::vector<Candidate> find_candidates(const Pool& pool, const Prompt& prompt);

}  // namespace kvatlas
