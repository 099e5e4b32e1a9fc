// Announces a replay's sources on NATS, each through a Publisher of its own, so that services see live workers.
#pragma once

#include <kvatlas/transport/publisher.hpp>

#include "indexer/sync_options.hpp"

namespace kvatlas::logs {

/// Its methods throw std::runtime_error if the broker stays away.
class Republisher final : public SyncObserver {
 public:
  explicit Republisher(NatsOptions nats);
  /// Says no goodbye, so services keep the blocks until they forget a silent worker.
  ~Republisher() override;

  void described(const CatalogSource& source) override;
  void applied(const CatalogSource& source, const EventBatch& events) override;
  void gap(const CatalogSource&) override {}
  void replaced(const CatalogSource& source) override;
  void closed(const CatalogSource& source, bool said_goodbye) override;

  /// Returns once the broker has everything, and services have stopped asking for snapshots.
  void finish();

 private:
  struct Entry {
    std::unique_ptr<Publisher> publisher;
    /// Of what has been announced.
    std::uint64_t digest = 0;
  };

  void flush();

  const NatsOptions nats_;
  std::map<SourceId, Entry> entries_;
  std::size_t unflushed_blocks_ = 0;
};

}  // namespace kvatlas::logs
