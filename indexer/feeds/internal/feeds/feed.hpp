// A feed brings workers' events into a catalog. It opens a source for each rank, applies that rank's events, and closes
// the source when the worker leaves. Each feed runs on threads of its own, and all of its methods are thread-safe.
#pragma once

#include "indexer/sync_options.hpp"

namespace kvatlas {

class Feed {
 public:
  struct Status {
    /// Whether the feed has caught up with its workers, so that a router that is starting may report that it is ready.
    bool first_sync_done = false;
    /// If this is false, the fields below are unused.
    bool has_broker = false;
    /// Whether the broker answers, and if not, why.
    bool connected = false;
    std::string last_error;
    SyncTotals totals;
  };

  virtual ~Feed() = default;

  /// The kind of the sources that this feed opens.
  virtual FeedKind kind() const = 0;
  /// Closes the source before it returns, and ignores its further events. An unknown key changes nothing.
  virtual void remove(const SourceKey& key) = 0;
  /// Lets a removed source come back with its next message.
  virtual void readmit(const SourceKey& key) = 0;
  /// Returns without waiting for the network.
  virtual Status status() const = 0;
};

}  // namespace kvatlas
