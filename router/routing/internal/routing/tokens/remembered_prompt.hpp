// What is kept of a prompt so that a later turn can continue it: its block hashes and its last tokens.
//
// It does not change once it is made, so any thread may read it. The turns of a chat, and chats with one system prompt,
// share the memory of the hashes that they have in common.
#pragma once

#include <atomic>
#include <memory>

#include "routing/openai/engine_tokens.hpp"

namespace kvatlas {

/// Counts some bytes in a total for as long as it lives. The total must outlive it.
class Charge {
 public:
  Charge(std::atomic<std::size_t>& total, std::size_t bytes) : total_(total), bytes_(bytes) { total_ += bytes_; }
  ~Charge() { total_ -= bytes_; }
  Charge(const Charge&) = delete;
  Charge& operator=(const Charge&) = delete;

 private:
  std::atomic<std::size_t>& total_;
  const std::size_t bytes_;
};

/// How a pool hashes the prompts of one adapter and salt.
struct Hashing {
  std::string model;
  /// As block_forms() gives them.
  std::vector<BlockForm> forms;
  HashSeed seed = HashSeed::plain;
  bool is_traced = false;
  bool block_size_is_guess = false;
};

/// A prompt with the tokens that it points to. It can be moved, but a copy would point to the original's.
struct HashedPrompt {
  TokenList tokens;
  Prompt prompt;

  HashedPrompt(EngineTokens whole, const Hashing& hashing);
  HashedPrompt(HashedPrompt&&) = default;
  HashedPrompt& operator=(HashedPrompt&&) = default;

 private:
  friend class RememberedPrompt;
  HashedPrompt() = default;
  /// Hashes the blocks that have no hash yet.
  void complete(const Hashing& hashing);
};

/// Turns one prompt into another: its last `removed` tokens give way to the `added` ones.
struct Edit {
  std::size_t removed = 0;
  /// The offsets of its images count from its own first token.
  EngineTokens added;
};

class RememberedPrompt {
 public:
  /// It shares what it can with `earlier`, which may be null. Its memory is counted in `total_bytes`.
  RememberedPrompt(const Prompt& prompt, const Hashing& hashing, const RememberedPrompt* earlier,
                   std::atomic<std::size_t>& total_bytes);

  std::span<const Token> last_tokens() const { return last_tokens_; }

  /// Nothing if the edit reaches into a block whose tokens are gone. `hashing` must be the one that it was made with.
  std::optional<HashedPrompt> edited(const Edit& edit, const Hashing& hashing) const;

  /// The start of the first block in which the prompts differ, if they do. `whole` must have been hashed as this was.
  std::optional<std::size_t> first_difference(const Prompt& whole) const;

  /// Set once an engine has counted another number of tokens for it.
  mutable std::atomic<bool> is_doubted = false;

 private:
  struct Chunk;
  using Chunks = std::vector<std::shared_ptr<const Chunk>>;

  static Chunks split(std::span<const LocalHash> hashes, const Chunks* earlier, std::atomic<std::size_t>& total_bytes);
  static std::vector<LocalHash> join(const Chunks& chunks, std::size_t count);

  /// For each block form.
  std::vector<Chunks> hashes_;
  /// As in Prompt.
  std::uint32_t first_token_ = 0;
  std::vector<Token> last_tokens_;
  std::vector<Image> images_;
  std::vector<std::uint64_t> trace_links_;
  std::optional<Charge> charge_;
};

}  // namespace kvatlas
