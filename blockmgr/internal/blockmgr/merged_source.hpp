// Publishes two caches as one source: an engine's own device cache, which is known from the engine's events, and a
// block manager's host and disk tiers. Either cache can be cleared without the other.
//
// It is thread-safe, except that only one thread at a time may call read_engine_events().
#pragma once

#include <kvatlas/transport/publisher.hpp>

#include <mutex>

#include "events/engine/normaliser.hpp"
#include "events/engine/resume_points.hpp"

namespace kvatlas::blockmgr {

/// The EventSink methods take the block manager's events.
class MergedSource final : public EventSink {
 public:
  /// `options.info` must have the block size.
  explicit MergedSource(PublisherOptions options);

  /// Takes a batch in vLLM's format. Throws DecodeError if it is malformed. An event that cannot be used is skipped,
  /// counted, and shown as the source's problem.
  void read_engine_events(std::string_view payload);
  const SkipCounts& skipped() const { return normaliser_.skipped(); }

  Publisher& publisher() { return publisher_; }

  /// For a hybrid model, call this before any event, with the groups that are not of full attention. The next two
  /// methods take their blocks in the lower tiers, and `group` is a position in this list. Such a block has the name of
  /// the full-attention block that ends where it ends.
  void set_cache_groups(std::span<const CacheGroup> groups);
  void group_stored(Tier tier, std::uint32_t group, std::span<const BlockName> names);
  void group_removed(Tier tier, std::uint32_t group, std::span<const BlockName> names);

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override;
  void stored_by_name(Tier tier, std::span<const BlockName> names) override;
  void removed(Tier tier, std::span<const BlockName> names) override;
  /// Must not run at the same time as read_engine_events().
  void cleared() override;

 private:
  /// Applies a change of the lower tiers to `resume_points_`, and announces what follows from it.
  template <typename Change>
  void track(Change change);

  const std::uint32_t block_size_;
  Normaliser normaliser_;
  EventBatch batch_;
  std::string problem_;
  bool device_needs_resume_points_ = false;
  std::mutex mutex_;  // guards resume_points_, and is taken before the publisher's locks
  ResumePoints resume_points_;
  Publisher publisher_;
};

}  // namespace kvatlas::blockmgr
