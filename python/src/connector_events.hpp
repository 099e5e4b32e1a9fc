// Passes a connector's tier events to its publisher, and keeps them for Python, as far as each is wanted. It is
// thread-safe.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <tuple>
#include <unordered_map>

#include "blockmgr/merged_source.hpp"

namespace kvatlas::python {

/// What happened ("stored", "removed" or "cleared"), where, and to which sequence hashes.
using Change = std::tuple<std::string, Tier, std::vector<std::uint64_t>>;

/// The cache groups other than the chain's: the group, its block size, and its window as in CacheGroup. A group without
/// a window here is one that routers do not follow.
using OtherGroups = std::vector<std::tuple<std::uint32_t, std::uint32_t, std::optional<std::uint32_t>>>;

class ConnectorEvents final : public EventSink {
 public:
  ConnectorEvents(const PublisherOptions& publishing, const OtherGroups& groups, bool keep);

  std::optional<blockmgr::MergedSource> source;

  std::vector<Change> take();
  bool has_changes();

 private:
  /// How the source knows a block of another group. If `group` is unset, it does not.
  struct Announced {
    std::optional<std::uint32_t> group;
    BlockName chain_block{};
  };

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override;
  void stored_by_name(Tier tier, std::span<const BlockName> names) override;
  void removed(Tier tier, std::span<const BlockName> names) override;
  void cleared() override;

  void publish_stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks);
  void publish_removed(Tier tier, std::span<const BlockName> names);
  void note(const char* kind, Tier tier, std::span<const BlockName> names);

  const bool keep_;
  const bool hybrid_;
  /// For each group that routers follow, its number at the source.
  std::map<std::uint32_t, std::uint32_t> followed_;
  /// The other groups' blocks in each tier. The block manager's lock guards them.
  std::array<std::unordered_map<BlockName, Announced>, tier_count> others_;
  std::mutex mutex_;
  std::vector<Change> changes_;
};

}  // namespace kvatlas::python
