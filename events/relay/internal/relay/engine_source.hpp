// One engine's events, however it offers them: on a ZMQ socket, or to whoever polls its server. One thread uses it.
#pragma once

#include "events/engine/polled_events.hpp"
#include "transport/zmq/engine_follower.hpp"

namespace kvatlas {

struct EngineSourceOptions {
  EngineOptions engine;
  /// If it has no endpoint, the server at `url` is polled.
  EngineAddress address;
  std::string url;
  /// After this long without a connection, the engine's blocks are forgotten.
  Duration forget_after = std::chrono::seconds(60);

  bool polls() const { return address.endpoint.empty(); }
};

class EngineSource {
 public:
  /// The listener's index is the data-parallel rank if the engine is polled. Throws std::invalid_argument for bad
  /// options, and std::runtime_error if the endpoint cannot be bound.
  static std::unique_ptr<EngineSource> open(const SourceKey& key, const EngineSourceOptions& options,
                                            EngineFollower::Listener listener);
  virtual ~EngineSource() = default;

  /// Does the work that is due, after waiting up to 100 ms for some, or as long as a poll takes.
  virtual void run() = 0;
  /// What follows the stream of index 0.
  virtual EngineFollower& first() = 0;
  /// What the engine has said of its tiers' sizes.
  virtual PolledEvents::Capacity capacity(std::size_t /*index*/) const { return {}; }
};

}  // namespace kvatlas
