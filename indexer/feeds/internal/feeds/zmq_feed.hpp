// Keeps a catalog in step with engines' own ZMQ streams. It runs on a thread of its own and is thread-safe.
//
// It reports through each source's FeedStatus: `connected`, the totals, `skipped`
// (events/internal/events/engine/skips.hpp) and `last_error`, which says why nothing is connected or else what last
// went wrong. SourceInfo::problem names a wrong block size, model or topic and a dead replay socket, each with its
// remedy.
#pragma once

#include "events/engine/engine_options.hpp"
#include "indexer/catalog.hpp"
#include "transport/zmq/engine_address.hpp"

namespace kvatlas {

struct ZmqWorker {
  /// If the batches name another rank that is not itself added, their source opens under that rank instead.
  SourceKey key;
  EngineAddress address;
  EngineOptions engine;
  /// Becomes SourceInfo::url.
  std::string url;

  friend bool operator==(const ZmqWorker&, const ZmqWorker&) = default;
};

class ZmqFeed {
 public:
  /// The catalog must outlive this object.
  explicit ZmqFeed(Catalog& catalog);
  ~ZmqFeed();

  /// Opens the source before it returns, and connects in the background. Adding a key again keeps its blocks if only
  /// the URL differs, and otherwise starts afresh. With `await_checkpoint`, batches wait up to 5 seconds for restore().
  /// Throws std::invalid_argument for bad values, CatalogFull, or std::runtime_error if the endpoint cannot be bound.
  void add(const ZmqWorker& worker, bool await_checkpoint = false);

  /// Closes the source before it returns. `key` is the one that was added, or that of an open source. False if neither.
  bool remove(const SourceKey& key);

  /// Binds `endpoint`, and adds a worker for each topic "kv@WORKER@MODEL" that is heard there. Such a worker is removed
  /// a minute after its connection breaks. Throws as add() does.
  void listen(const std::string& endpoint, const EngineOptions& engine = {});

  /// The workers as they were added or heard, in the order of their keys.
  std::vector<ZmqWorker> workers() const;

  /// Bytes from which a sibling replica can start. Empty if the key was not added or there is nothing to start from.
  std::string checkpoint(const SourceKey& key) const;
  /// Starts an added worker from a sibling's checkpoint, and says whether that was of use. Pass empty bytes if no
  /// sibling has one. Throws DecodeError if they are damaged or the sibling reads the engine with other options.
  bool restore(const SourceKey& key, std::string_view checkpoint);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
