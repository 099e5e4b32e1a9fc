// Keeps a catalog in step with the RouterEvents on a NATS subject, which Dynamo's workers or any NATS client publish.
// A source opens with its first event. It runs on threads of its own and is thread-safe.
#pragma once

#include <kvatlas/transport/nats_options.hpp>

#include "indexer/sync_options.hpp"

namespace kvatlas {

struct DynamoOptions {
  /// May hold wildcards.
  std::string subject;
  /// The events carry none of these three.
  std::string model;
  std::string routing_group = "default";
  std::uint32_t block_size = 0;
  /// Such workers send no heartbeat and no goodbye, so a source is closed after this long without an event.
  Duration forget_after = std::chrono::hours(1);
};

class DynamoFeed {
 public:
  struct Status {
    /// Whether the broker answers, and if not, why.
    bool connected = false;
    std::string last_error;
    /// True from the time that the broker had the subscription.
    bool subscribed = false;
    std::uint64_t messages = 0;
    SyncTotals totals;
  };

  /// Connects in the background. Throws std::invalid_argument for bad options. The catalog must outlive this object.
  DynamoFeed(Catalog& catalog, const NatsOptions& nats, const DynamoOptions& options);
  ~DynamoFeed();

  /// Closes the source before it returns. It stays out until readmit(), or until its event ids start again.
  void remove(const SourceKey& key);
  void readmit(const SourceKey& key);

  Status status() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
