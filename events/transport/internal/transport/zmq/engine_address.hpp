#pragma once

#include <string>

namespace kvatlas {

/// Where one engine rank publishes its events.
struct EngineAddress {
  /// tcp://HOST:PORT or ipc://PATH.
  std::string endpoint;
  /// Listen there instead of dialling. Any number of engines may share a bound endpoint.
  bool bind = false;
  /// Takes only messages with this topic. If it is empty and the endpoint is shared, the topic must be the worker's id
  /// or "kv@ID@MODEL".
  std::string topic;
  /// Always dialled. May be empty.
  std::string replay_endpoint;

  friend bool operator==(const EngineAddress&, const EngineAddress&) = default;
};

}  // namespace kvatlas
