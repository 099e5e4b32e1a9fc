// A prefix cache that behaves as vLLM's does, and writes vLLM's events: it evicts the least recently used leaf, names a
// cache salt only with a prompt's first block, and stores a long prefill in several steps.
#pragma once

#include <kvatlas/events/types.hpp>

#include <map>
#include <span>
#include <string>
#include <vector>

namespace kvatlas::test {

struct SaltedTokens {
  std::string salt;
  std::vector<Token> tokens;

  friend auto operator<=>(const SaltedTokens&, const SaltedTokens&) = default;
};

class EngineModel {
 public:
  static constexpr std::uint32_t block_size = 2;

  explicit EngineModel(std::size_t capacity_blocks) : capacity_blocks_(capacity_blocks) {}

  /// How many of the prompt's first blocks it holds.
  std::size_t held_blocks(const SaltedTokens& prompt) const;

  /// Computes the prompt up to this many blocks, and keeps them in use. `in_use` of them already are.
  void compute(const SaltedTokens& prompt, std::size_t in_use, std::size_t blocks);
  void release(const SaltedTokens& prompt, std::size_t in_use);

  /// The events since the last call, as one batch. It is empty if there were none.
  std::string take_batch();

 private:
  struct Block {
    std::size_t users = 0;
    /// Blocks are released from the last to the first, so a leaf always goes before its parent.
    std::uint64_t released = 0;
  };

  static std::vector<std::uint64_t> names_of(const SaltedTokens& prompt);
  void make_room();

  std::size_t capacity_blocks_;
  std::map<std::uint64_t, Block> blocks_;
  std::uint64_t releases_ = 0;
  std::vector<std::string> events_;
};

}  // namespace kvatlas::test
