// The trivial model of one source: each name has its whole path. Slow, and plainly right.
#pragma once

#include <kvatlas/indexer/index.hpp>

#include <map>

namespace kvatlas::test {

class CacheModel final : public EventSink {
 public:
  using Path = std::vector<LocalHash>;

  explicit CacheModel(bool count_copies = false) : count_copies_(count_copies) {}

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override;
  void stored_by_name(Tier tier, std::span<const BlockName> names) override;
  void removed(Tier tier, std::span<const BlockName> names) override;
  void cleared() override { blocks_.clear(); }

  Match match(SourceId id, const Path& prompt) const;
  std::array<std::uint64_t, tier_count> held_blocks() const;
  std::uint64_t digest() const;

 private:
  struct Block {
    LocalHash local;
    std::optional<BlockName> parent;
    Path path;  // empty while it waits for its parent
    std::array<int, tier_count> copies{};
  };

  void add_copy(Block& block, Tier tier) const;
  void place_orphans();
  bool holds(const Path& prompt, std::size_t depth, Tier tier) const;

  bool count_copies_;
  std::map<BlockName, Block> blocks_;
};

}  // namespace kvatlas::test
