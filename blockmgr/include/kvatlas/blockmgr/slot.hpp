// One request's blocks. The usual life of a slot:
//
//   Slot slot = manager.open(prompt);
//   slot.match();                                  // takes the cached prefix; lower tiers start loading
//   const std::size_t hit = slot.wait().tokens;    // at once, unless something loads
//   if (!slot.allocate(prompt.size())) { slot.preempt(); /* try again later */ }
//   /* compute tokens hit.. into slot.block_ids() */
//   slot.commit(prompt.size());
//   /* for each new token: append(), allocate(token_count()), compute, commit(token_count()) */
//
// One thread at a time may use a slot; different slots are independent. A slot may outlive its manager.
#pragma once

#include <kvatlas/blockmgr/block.hpp>

#include <chrono>
#include <span>

namespace kvatlas {

/// A cached prefix: blocks on the device, continued by blocks that come from host memory or from disk.
struct CacheHit {
  std::size_t device_blocks = 0;
  std::size_t host_blocks = 0;
  std::size_t disk_blocks = 0;
  /// The tokens in all of these.
  std::size_t tokens = 0;

  friend bool operator==(const CacheHit&, const CacheHit&) = default;
};

class Slot {
 public:
  Slot(Slot&& other) noexcept;
  Slot& operator=(Slot&& other) noexcept;
  /// Calls free().
  ~Slot();

  /// Takes the longest cached prefix that leaves at least one token to compute. Blocks in lower tiers start loading,
  /// as far as the device has room; slots that want the same block share one load. While the slot holds blocks, a
  /// further call changes nothing. If a peer is sending more of the prefix, the slot is loading until that has come.
  CacheHit match();

  /// Whether a peer is sending blocks of the prompt. A scheduler that cannot wait for a load may skip the request.
  bool fetching() const;

  /// Whether blocks are still loading, so that wait() would block.
  bool loading() const;

  /// Waits for the loads and returns the hit. It is shorter than match() said if a load failed, and longer if a peer
  /// has sent more. allocate() and commit() wait in the same way.
  CacheHit wait();
  /// Waits until nothing is loading. False if something still is after this time.
  bool wait_for(std::chrono::milliseconds timeout) const;

  /// Makes room for the first `tokens` tokens, which may be more than token_count(), evicting as needed.
  /// False, with nothing changed, if too many blocks are in use.
  [[nodiscard]] bool allocate(std::size_t tokens);

  /// Adds generated tokens. Throws std::logic_error if the slot was opened with hashes.
  void append(std::span<const Token> tokens);

  /// Says that the first `tokens` tokens are computed. Their whole blocks are registered, announced, and queued for
  /// the lower tiers. Where another slot registered a block first, this slot changes over to that one, so read
  /// block_ids() anew. Throws std::invalid_argument if there is no room for that many tokens.
  void commit(std::size_t tokens);

  /// Gives the blocks back and keeps every token. match() then finds whatever is still cached.
  void preempt();
  /// As preempt(), and forgets the appended tokens.
  void reset();
  /// Gives the blocks back and forgets every token.
  void free();

  /// The device blocks, in order. Empty until the loads have been waited for. Valid until the next change.
  std::span<const BlockId> block_ids() const;
  /// The hash of each whole block of the tokens. Valid until the next change.
  std::span<const SequenceHash> hashes() const;
  /// The prompt's tokens and the appended ones.
  std::size_t token_count() const;

 private:
  friend class BlockManager;
  class Impl;
  explicit Slot(std::unique_ptr<Impl> impl);

  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
