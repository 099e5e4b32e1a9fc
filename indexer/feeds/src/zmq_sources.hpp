// The catalog's sources for one worker that is read over ZMQ. It lives on the feed's thread.
#pragma once

#include "feeds/zmq_feed.hpp"
#include "transport/zmq/engine_follower.hpp"

namespace kvatlas {

class ZmqSources {
 public:
  /// The catalog and the options must outlive it.
  ZmqSources(Catalog& catalog, const SyncOptions& options, ZmqWorker described)
      : worker(std::move(described)), catalog_(catalog), options_(options) {}
  ~ZmqSources();
  ZmqSources(const ZmqSources&) = delete;
  ZmqSources& operator=(const ZmqSources&) = delete;

  /// Opens the first source, under the worker's own key. Throws as Catalog::open() does.
  void open() { open_as(0, worker.key); }

  /// An EngineFollower::Listener.
  void update(std::size_t index, EngineStream& stream, const EventBatch& events, const EngineLink& link);

  bool has_source(const SourceKey& key) const;
  const CatalogSource& first() const { return *slots_.front().source; }

  ZmqWorker worker;

 private:
  struct Slot {
    std::shared_ptr<CatalogSource> source;
    SourceInfo info;
    std::shared_ptr<PromptInbox> prompts;
    /// The rank that the batches name, once it has been dealt with.
    std::optional<std::uint32_t> rank;
    std::uint64_t logged_losses = 0;
    /// The source was closed because its engine was given up, so it opens again when the engine is back.
    bool departed = false;
  };

  void open_as(std::size_t index, const SourceKey& key);
  void open_if_free(std::size_t index, std::uint32_t rank);

  Catalog& catalog_;
  const SyncOptions& options_;
  std::vector<Slot> slots_{1};
};

}  // namespace kvatlas
