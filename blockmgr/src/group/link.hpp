// The connection between a tensor-parallel group's leader and its workers. It is a ZMQ socket with a thread of its own:
// a ROUTER at the leader, and a DEALER at each worker.
#pragma once

#include <functional>
#include <memory>
#include <string>

namespace kvatlas::blockmgr {

class Link {
 public:
  enum class Role { leader, worker };

  /// Both run on the link's thread, and must not throw.
  struct Handlers {
    /// `peer` names the worker, and is empty at a worker.
    std::function<void(const std::string& peer, std::string_view message)> message;
    /// Called about once every status_interval.
    std::function<void()> tick;
  };

  /// Throws std::invalid_argument for a malformed address, and std::runtime_error if it cannot be bound.
  Link(Role role, const std::string& address);
  ~Link();

  void start(Handlers handlers);
  /// Returns once no handler runs. Later messages go nowhere.
  void stop();

  /// Thread-safe, and never waits. A message to a peer that is away or far behind is dropped.
  void send(std::string peer, std::string message);

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas::blockmgr
