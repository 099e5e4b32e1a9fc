#pragma once

#include <kvatlas/blockmgr/block_manager.hpp>

#include <mutex>
#include <set>

namespace kvatlas::test {

using Names = std::vector<BlockName>;
using Tokens = std::vector<Token>;

inline constexpr std::uint32_t tokens_per_block = 4;
inline constexpr std::chrono::seconds patience{60};

/// A block for each letter, and one more token, so that every block can be a hit.
inline Tokens prompt(std::string_view letters) {
  Tokens tokens;
  for (const char letter : letters) tokens.insert(tokens.end(), tokens_per_block, static_cast<Token>(letter));
  tokens.push_back(0);
  return tokens;
}

inline std::vector<LocalHash> chain(std::string_view letters) {
  return local_hashes(prompt(letters), tokens_per_block);
}

/// The name of the last block.
inline BlockName name(std::string_view letters) { return name_of(sequence_hashes(chain(letters)).back()); }

inline CacheHit match_of(std::size_t device, std::size_t host = 0, std::size_t disk = 0) {
  return {device, host, disk, (device + host + disk) * tokens_per_block};
}

/// Follows the events, and counts those that contradict the earlier ones.
class Recorder final : public EventSink {
 public:
  struct State {
    std::array<std::set<BlockName>, tier_count> held;
    Names removals;
    std::size_t stored_events = 0;
    std::size_t removed_events = 0;
    std::size_t clears = 0;
    std::size_t faults = 0;
  };

  State state() const {
    const std::scoped_lock lock(mutex_);
    return state_;
  }
  std::set<BlockName> held(Tier tier) const { return state().held[static_cast<std::size_t>(tier)]; }

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    const std::scoped_lock lock(mutex_);
    ++state_.stored_events;
    std::optional<SequenceHash> hash;
    if (parent) hash = static_cast<SequenceHash>(*parent);
    for (const StoredBlock& block : blocks) {
      hash = sequence_hash(hash, block.local);
      const bool is_new = state_.held[static_cast<std::size_t>(tier)].insert(block.name).second;
      if (!is_new || block.name != name_of(*hash)) ++state_.faults;
    }
  }

  void stored_by_name(Tier, std::span<const BlockName>) override { ++state_.faults; }

  void removed(Tier tier, std::span<const BlockName> names) override {
    const std::scoped_lock lock(mutex_);
    ++state_.removed_events;
    for (const BlockName gone : names) {
      state_.removals.push_back(gone);
      if (state_.held[static_cast<std::size_t>(tier)].erase(gone) == 0) ++state_.faults;
    }
  }

  void cleared() override {
    const std::scoped_lock lock(mutex_);
    ++state_.clears;
    state_.held = {};
  }

 private:
  mutable std::mutex mutex_;
  State state_;
};

/// Runs a request that has no bytes from start to end, and returns its hit.
inline CacheHit serve(BlockManager& manager, std::string_view letters, const SlotOptions& options = {}) {
  const Tokens tokens = prompt(letters);
  Slot slot = manager.open(tokens, options);
  slot.match();
  const CacheHit hit = slot.wait();
  if (!slot.allocate(tokens.size() - 1)) throw std::runtime_error("no room for the prompt");
  slot.commit(tokens.size() - 1);
  return hit;
}

}  // namespace kvatlas::test
