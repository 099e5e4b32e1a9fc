#pragma once

#include <sys/types.h>

#include <string>
#include <vector>

namespace kvatlas::test {

/// A loopback TCP port that was free a moment ago.
int free_port();

/// A real nats-server on loopback. It dies with this object or this process.
class NatsServer {
 public:
  /// Starts it with these further arguments, and waits until it accepts connections.
  explicit NatsServer(std::vector<std::string> arguments = {});
  ~NatsServer() { kill(); }
  NatsServer(const NatsServer&) = delete;
  NatsServer& operator=(const NatsServer&) = delete;

  std::string url() const { return "nats://127.0.0.1:" + std::to_string(port_); }

  /// The INFO line that a new client gets.
  std::string greeting() const;

  void kill();
  /// Starts it again on the same port.
  void start();
  void pause() const;
  void resume() const;

 private:
  std::vector<std::string> arguments_;
  int port_;
  pid_t pid_ = 0;
};

}  // namespace kvatlas::test
