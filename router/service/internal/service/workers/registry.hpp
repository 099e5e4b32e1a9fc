// The workers that an operator has named, as opposed to those that announce themselves.
//
// It is thread-safe, but its changes wait for the feeds and free blocks, so keep them off the loops that serve
// requests.
#pragma once

#include "base/request_error.hpp"
#include "feeds/zmq_feed.hpp"
#include "routing/fleet.hpp"
#include "service/workers/worker_spec.hpp"

namespace kvatlas {

class Peers;

class Registry {
 public:
  enum class Origin : std::uint8_t { api, flag, file, dns, pods };

  /// Each must outlive the registry.
  struct Parts {
    Catalog& catalog;
    Fleet& fleet;
    ZmqFeed& zmq;
    /// Every feed that runs, including `zmq`.
    std::vector<Feed*> feeds;
    Peers& peers;
  };

  /// Unless `models` is empty, workers of other models are refused.
  Registry(const Parts& parts, std::vector<std::string> models) : parts_(parts), models_(std::move(models)) {}

  /// Replaces a registration with the same key, and keeps its blocks if its events are read as before.
  /// Throws std::invalid_argument, CatalogFull, or RequestError if it contradicts another or the service's settings.
  void add(const WorkerSpec& spec, Origin origin);

  /// Removes the matching sources with their blocks, however they came. False if there were none.
  bool remove(const WorkerFilter& filter);

  /// Makes `specs` the registrations of this origin, leaving out other models. Returns why some could not be added.
  std::vector<std::string> replace_all(Origin origin, const std::vector<WorkerSpec>& specs);

  /// Call it about once a second. It reopens a registered worker's source if a publisher with the same key has left and
  /// closed it. It also drops a publisher that has gone quiet once a newer one announces the same URL.
  void tidy();

 private:
  struct Entry {
    WorkerSpec spec;
    Origin origin;
  };

  bool serves(const std::string& model) const;
  void check_block_size(const WorkerSpec& spec) const;
  void add_locked(const WorkerSpec& spec, Origin origin);
  void open_without_events(const WorkerSpec& spec);
  void forget(const WorkerSpec& spec);
  /// Null for a source without events.
  Feed* feed_of(const CatalogSource& source) const;
  void drop_superseded();

  Parts parts_;
  const std::vector<std::string> models_;
  std::mutex mutex_;
  std::map<SourceKey, Entry> entries_;
};

}  // namespace kvatlas
