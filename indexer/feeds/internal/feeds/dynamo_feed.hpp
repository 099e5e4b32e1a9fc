// The feed for Dynamo's RouterEvents on a NATS subject. A source opens with its first event. The format has no
// snapshots, so a source that has missed events stays partial.
#pragma once

#include <kvatlas/transport/nats_options.hpp>

#include "feeds/feed.hpp"

namespace kvatlas {

struct DynamoOptions {
  /// May hold wildcards.
  std::string subject;
  /// The events do not name their model, routing group or block size, so these apply to all of them.
  std::string model;
  std::string routing_group = "default";
  std::uint32_t block_size = 0;
  /// Dynamo's workers send no heartbeat and no goodbye, so a source is closed after this long without an event, unless
  /// its engine lives. The time starts again after an outage of the broker.
  Duration forget_after = std::chrono::hours(1);
  EngineLives engine_lives = SyncOptions().engine_lives;
};

/// Connects in the background. Throws std::invalid_argument for bad options. The catalog must outlive the feed.
///
/// Its first sync is done once the broker has the subscription. A removed worker whose event ids start again has
/// restarted, and comes back without readmit().
std::unique_ptr<Feed> open_dynamo_feed(Catalog& catalog, const NatsOptions& nats, const DynamoOptions& options);

}  // namespace kvatlas
