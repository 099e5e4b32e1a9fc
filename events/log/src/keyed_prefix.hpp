// Finds the prefix that a request record's `prefix_hash` stands for.
//
// The hash cannot be reversed. So this follows the chains of blocks that a log stores, and hashes each chain that has
// the right length until one matches.
#pragma once

#include <functional>
#include <string>
#include <unordered_map>

#include "events/event_batch.hpp"

namespace kvatlas::logs {

class KeyedPrefix final : public EventSink {
 public:
  /// Whether the text has the form of a prefix hash, such as 16:0a1b2c3d4e5f60.
  static bool is_one(std::string_view text);

  /// `encrypt` applies the router's trace key. Throws std::invalid_argument if there is none.
  KeyedPrefix(const std::string& text, std::function<std::uint64_t(std::uint64_t)> encrypt);

  /// The prefix's blocks. It is empty until the events have stored them.
  const std::vector<LocalHash>& found() const { return found_; }

  /// Says whose events follow. A block's name means something only within its source.
  void read_from(std::uint64_t source) { names_ = &sources_[source]; }

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override;
  void stored_by_name(Tier, std::span<const BlockName>) override {}
  void removed(Tier, std::span<const BlockName>) override {}
  void cleared() override { names_->clear(); }
  void cleared_tier(Tier) override {}

 private:
  struct Block {
    /// Its parent's position in `blocks_`, unless it is the first.
    std::uint32_t parent;
    /// The length of the chain that it ends.
    std::uint32_t length;
    LocalHash local;
  };
  using Names = std::unordered_map<BlockName, std::uint32_t>;

  void test(std::uint32_t last);

  std::uint32_t length_ = 0;
  std::uint64_t hash_ = 0;
  std::function<std::uint64_t(std::uint64_t)> encrypt_;
  std::vector<Block> blocks_;
  std::unordered_map<std::uint64_t, Names> sources_;
  Names* names_ = nullptr;
  std::vector<LocalHash> found_;
};

}  // namespace kvatlas::logs
