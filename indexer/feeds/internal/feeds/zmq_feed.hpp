// The feed for stock engines' ZMQ streams. Each worker is read by one of its threads, and every endpoint that it binds
// by the first. Every method but kind(), readmit() and status() waits for those threads.
//
// Trouble is reported for each source. FeedStatus::last_error says why nothing is connected, or else what last went
// wrong. SourceInfo::problem names a wrong block size, model or topic, or a dead replay socket, with the remedy.
//
// A connection stands in for heartbeats. Once it has broken, a worker falls silent and loses its blocks as a publisher
// does. If it has no URL, its sources are then closed too, until it connects again.
#pragma once

#include "events/engine/engine_options.hpp"
#include "feeds/feed.hpp"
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

class ZmqFeed final : public Feed {
 public:
  /// The catalog must outlive this object. Of the options, only `threads` and those about silence apply.
  ZmqFeed(Catalog& catalog, const SyncOptions& options);
  ~ZmqFeed() override;

  FeedKind kind() const override { return FeedKind::zmq; }
  /// `key` is the one that was added, or that of an open source.
  void remove(const SourceKey& key) override;
  /// Does nothing, because this feed keeps no record of removed workers.
  void readmit(const SourceKey&) override {}
  /// The first sync counts as done while no source is recovering.
  Status status() const override;

  /// Opens the source before it returns, and connects in the background. Adding a key again keeps its blocks if only
  /// the URL differs, and otherwise starts afresh. With `await_checkpoint`, batches wait up to 5 seconds for restore().
  /// Throws std::invalid_argument for bad values, CatalogFull, or std::runtime_error if the endpoint cannot be bound.
  void add(const ZmqWorker& worker, bool await_checkpoint = false);

  /// Binds `endpoint`, and adds a worker for each topic "kv@WORKER@MODEL" that is heard there. Such a worker is removed
  /// when its sources are closed. Throws as add() does.
  void listen(const std::string& endpoint, const EngineOptions& engine = {});

  /// The workers as they were added or heard, in the order of their keys.
  std::vector<ZmqWorker> workers() const;

  /// The worker's checkpoint, for another replica. Empty if the key was not added or there is nothing to start from.
  std::string checkpoint(const SourceKey& key) const;
  /// Starts an added worker from a peer's checkpoint, and returns whether it could be used. Pass empty bytes if no
  /// peer has one. Throws DecodeError if they are damaged or the peer reads the engine with other options.
  bool restore(const SourceKey& key, std::string_view checkpoint);

 private:
  class Lane;

  Catalog& catalog_;
  /// Keeps a key from being added to two lanes at once.
  std::mutex add_mutex_;
  std::vector<std::unique_ptr<Lane>> lanes_;
};

}  // namespace kvatlas
