// Reads any number of engines' ZMQ streams on the caller's thread, each in turn. Only wake() is thread-safe.
#pragma once

#include <list>
#include <map>

#include "transport/zmq/engine_follower.hpp"
#include "transport/zmq/zmq_subscriber.hpp"

namespace kvatlas {

class EngineReader {
 public:
  /// Called for a topic "kv@WORKER@MODEL" that has no follower. If it calls add(), the new follower gets the message.
  using Discover = std::function<void(std::string_view worker, std::string_view model)>;

  /// The blocks of an engine that has been disconnected for `forget_after` are forgotten.
  explicit EngineReader(Duration forget_after = Duration::max());
  ~EngineReader();

  /// The listener is first called from run(). Throws as ZmqSubscriber does.
  EngineFollower& add(const SourceKey& key, const EngineAddress& address, const EngineOptions& engine,
                      EngineFollower::Listener listener);
  void remove(EngineFollower& follower);

  /// Binds the endpoint until the reader is destroyed. Throws as ZmqSubscriber does.
  void listen(const std::string& endpoint, Discover discover);
  /// Opens the endpoint for good, and gives its messages to `handle` instead of routing them by topic. The handler may
  /// add followers at the same address and pass messages to them. Throws as ZmqSubscriber does.
  const ZmqSubscriber& tap(const EngineAddress& address, ZmqHandler handle);

  /// Does the work that is due, after waiting up to 100 ms for some.
  void run();
  void wake() const { turns_.wake(); }

 private:
  struct Port;
  struct Entry {
    std::unique_ptr<EngineFollower> follower;
    Port* port;
  };

  Port& open(const std::string& endpoint, bool bind);

  const Duration forget_after_;
  SocketTurns turns_;
  std::list<Port> ports_;
  std::map<const EngineFollower*, Entry> followers_;
  Time next_watch_;
};

}  // namespace kvatlas
