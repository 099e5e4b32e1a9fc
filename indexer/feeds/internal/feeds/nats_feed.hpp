// The feed for kvatlas's own publishers on NATS. It discovers them by their heartbeats, fetches their snapshots, and
// drops those that say goodbye or stay silent. The decisions are made by Sync (indexer/sync.hpp).
#pragma once

#include <kvatlas/transport/nats_options.hpp>

#include "feeds/feed.hpp"

namespace kvatlas {

class NatsFeed final : public Feed {
 public:
  /// Connects in the background. Throws std::invalid_argument for bad options.
  /// The catalog and the observer, which may be null, must outlive this object.
  NatsFeed(Catalog& catalog, const NatsOptions& nats, const SyncOptions& options = {},
           SyncObserver* observer = nullptr);
  ~NatsFeed() override;

  FeedKind kind() const override { return FeedKind::nats; }
  /// A publisher that restarts has a new epoch, and comes back without readmit().
  void remove(const SourceKey& key) override;
  void readmit(const SourceKey& key) override;
  /// The first sync is done once every publisher has had time for a heartbeat and no snapshot is under way.
  Status status() const override;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
