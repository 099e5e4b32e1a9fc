// The feed for kvatlas's own publishers on NATS. It discovers them by their heartbeats, fetches their snapshots, and
// drops those that say goodbye or stay silent. The decisions are made by Sync (indexer/sync.hpp).
#pragma once

#include <kvatlas/transport/nats_options.hpp>

#include "feeds/feed.hpp"

namespace kvatlas {

/// Connects in the background. Throws std::invalid_argument for bad options. The catalog and the observer, which may be
/// null, must outlive the feed.
///
/// Its first sync is done once every publisher has had time for a heartbeat and no snapshot is under way. A removed
/// publisher that restarts has a new epoch, and comes back without readmit().
std::unique_ptr<Feed> open_nats_feed(Catalog& catalog, const NatsOptions& nats, const SyncOptions& options = {},
                                     SyncObserver* observer = nullptr);

}  // namespace kvatlas
