// Finds the follower that a message belongs to, by its topic, when several engines may send to one socket.
#pragma once

#include <map>

#include "events/engine/topic.hpp"
#include "transport/zmq/engine_follower.hpp"

namespace kvatlas {

/// A topic may be any bytes. This returns its start in ASCII, for an error message.
std::string printable_topic(std::string_view topic);

class TopicRoutes {
 public:
  /// A dialled socket has one engine behind it, so its follower takes every topic unless it asks for one.
  explicit TopicRoutes(bool bound) : bound_(bound) {}

  void add(EngineFollower& follower);
  void remove(EngineFollower& follower);
  const std::vector<EngineFollower*>& followers() const { return followers_; }

  /// Null if the message belongs to no follower.
  EngineFollower* find(const ZmqMessage& message);

  /// From now on a topic must name its worker.
  void require_names() { names_required_ = true; }
  void peer_lost(int peer);

 private:
  std::vector<EngineFollower*> owners_of(const ZmqMessage& message);

  /// While a socket has had only one worker, that worker takes the first topic that is heard, whatever it is.
  struct Adopted {
    std::string topic;
    std::string worker;
    std::optional<int> peer;
  };

  const bool bound_;
  bool names_required_ = false;
  std::optional<Adopted> adopted_;
  std::vector<EngineFollower*> followers_;
  /// The ranks of a worker share its topic.
  std::map<std::string, std::vector<EngineFollower*>, std::less<>> known_;
};

}  // namespace kvatlas
