// Announces a replay's sources on NATS, each through a Publisher of its own, so that routers see live workers. It is
// not thread-safe.
#pragma once

#include <kvatlas/transport/publisher.hpp>

#include "indexer/sync_options.hpp"

namespace kvatlas::logs {

/// Its methods throw std::runtime_error if the broker stays away.
class Republisher final : public SyncObserver {
 public:
  explicit Republisher(NatsOptions nats);
  /// Sends no goodbye, so routers keep the blocks until they forget the worker for its silence.
  ~Republisher() override;

  void described(const CatalogSource& source) override;
  void applied(const CatalogSource& source, const EventBatch& events) override;
  void gap(const CatalogSource&) override {}
  void replaced(const CatalogSource& source) override;
  void closed(const CatalogSource& source, bool said_goodbye) override;

  /// Returns once the broker has everything, and routers have stopped asking for snapshots.
  void finish();

 private:
  struct Entry {
    std::unique_ptr<Publisher> publisher;
    /// The digest of the blocks that have been announced.
    std::uint64_t digest = 0;
  };

  void flush();

  const NatsOptions nats_;
  std::map<SourceId, Entry> entries_;
  std::size_t unflushed_blocks_ = 0;
};

}  // namespace kvatlas::logs
