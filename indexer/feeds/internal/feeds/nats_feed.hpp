// Keeps a catalog in step with the kvatlas publishers on a NATS connection: it discovers them from their heartbeats,
// fetches snapshots, and drops those that leave or stay silent. It runs on threads of its own and is thread-safe.
#pragma once

#include <kvatlas/transport/nats_options.hpp>

#include "indexer/sync_options.hpp"

namespace kvatlas {

class NatsFeed {
 public:
  struct Status {
    /// Whether the broker answers, and if not, why.
    bool connected = false;
    std::string last_error;
    /// True from the time that every publisher has had time for a heartbeat and no snapshot was under way.
    bool first_sync_done = false;
    SyncTotals totals;
  };

  /// Connects in the background. Throws std::invalid_argument for bad options.
  /// The catalog and the observer, which may be null, must outlive this object.
  NatsFeed(Catalog& catalog, const NatsOptions& nats, const SyncOptions& options = {},
           SyncObserver* observer = nullptr);
  ~NatsFeed();

  /// Closes the source before it returns. Nothing from the same run of its publisher brings it back, until readmit().
  void remove(const SourceKey& key);
  void readmit(const SourceKey& key);

  Status status() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
