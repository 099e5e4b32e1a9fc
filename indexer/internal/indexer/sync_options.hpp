// What users of the sync state machine set and see.
#pragma once

#include "indexer/catalog.hpp"

namespace kvatlas {

/// Whether a source whose events have ended is known by other means to have a running engine. A feed asks before it
/// closes such a source, and keeps asking while the answer is yes. The function must not call the feed.
using EngineLives = std::function<bool(const CatalogSource&)>;

struct SyncOptions {
  /// The models to follow; all of them if empty.
  std::vector<std::string> models;
  /// A source that is not heard for `silent_after` is silent. After `forget_after` it loses its blocks, and is closed
  /// unless its engine lives. Time in which the broker does not answer is not counted.
  Duration silent_after = std::chrono::seconds(5);
  Duration forget_after = std::chrono::seconds(60);
  EngineLives engine_lives = [](const CatalogSource&) { return false; };
  /// Hears that a worker has taken the order with this id, or, with a result, that its fetch has ended.
  std::function<void(std::uint64_t id, const std::optional<FetchResult>&, Time now)> on_fetch_reply;
  /// How many threads a feed applies events on. Each worker belongs to one of them.
  std::size_t threads = 1;
  std::size_t max_concurrent_recoveries = 8;
  /// The limits of one recovery: the snapshot, and the live batches that wait for it.
  std::size_t max_snapshot_bytes = std::size_t{1} << 30;
  std::size_t max_held_bytes = std::size_t{32} << 20;
};

/// A feed's counters that belong to no open source. All but `recovering` count messages.
struct SyncTotals {
  std::uint64_t undecodable = 0;
  /// Messages from a source that a limit of the catalog keeps out.
  std::uint64_t refused = 0;
  /// Messages from an epoch that has ended or was removed.
  std::uint64_t late = 0;
  /// Publishers whose snapshot is under way or waits for its turn, now.
  std::size_t recovering = 0;
  /// The cause of the latest undecodable or refused message.
  std::string last_error;
};

/// Is told of each change after the sync state machine has made it, one call at a time on each of the feed's threads.
/// The source does not change during a call. An observer may read the catalog, but must not call the feed.
class SyncObserver {
 public:
  virtual ~SyncObserver() = default;
  /// The source was opened, or its info changed in more than the load.
  virtual void described(const CatalogSource& source) = 0;
  virtual void applied(const CatalogSource& source, const EventBatch& events) = 0;
  /// Events were lost. A snapshot follows if the publisher answers.
  virtual void gap(const CatalogSource& source) = 0;
  /// The source's whole state was replaced; dump() gives the new one.
  virtual void replaced(const CatalogSource& source) = 0;
  /// `said_goodbye` is false if it fell silent or was removed.
  virtual void closed(const CatalogSource& source, bool said_goodbye) = 0;
};

}  // namespace kvatlas
