// Publishes two caches as one source: an engine's own device cache, which is known from the engine's events, and a
// block manager's host and disk tiers. Either cache can be cleared without the other.
//
// It is thread-safe, except that only one thread at a time may call read_engine_events().
#pragma once

#include <kvatlas/transport/publisher.hpp>

#include "events/engine/normaliser.hpp"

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

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override {
    publisher_.stored(tier, parent, blocks);
  }
  void stored_by_name(Tier tier, std::span<const BlockName> names) override { publisher_.stored_by_name(tier, names); }
  void removed(Tier tier, std::span<const BlockName> names) override { publisher_.removed(tier, names); }
  /// Must not run at the same time as read_engine_events().
  void cleared() override;

 private:
  Normaliser normaliser_;
  EventBatch batch_;
  std::string problem_;
  Publisher publisher_;
};

}  // namespace kvatlas::blockmgr
