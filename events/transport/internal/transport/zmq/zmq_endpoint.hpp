// ZMQ's endpoints, tcp://HOST:PORT and ipc://PATH, as addresses for plain sockets.
#pragma once

#include <sys/socket.h>

#include <future>
#include <string>
#include <vector>

namespace kvatlas {

struct SocketAddress {
  const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&storage); }

  sockaddr_storage storage{};
  socklen_t size = 0;
};

/// Throws std::invalid_argument unless it has one of the two forms. Only a bound host may be `*`.
void check_zmq_endpoint(const std::string& endpoint, bool bind);

/// The addresses to dial, IPv4 first; none if a name is unknown. Only a name is looked up in the background.
std::future<std::vector<SocketAddress>> addresses_to_dial(const std::string& endpoint);

/// Returns a listening socket that does not block. The host may also be the name of a network interface.
/// Throws std::runtime_error.
int listen_on(const std::string& endpoint);

}  // namespace kvatlas
