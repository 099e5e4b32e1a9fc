#include "base/tcp.hpp"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>

namespace kvatlas {

void tune_tcp(int descriptor, KeepAlive keep_alive) {
  const auto set = [&](int level, int option, int value) {
    setsockopt(descriptor, level, option, &value, sizeof value);
  };
  set(IPPROTO_TCP, TCP_NODELAY, 1);
  set(SOL_SOCKET, SO_KEEPALIVE, 1);
  set(IPPROTO_TCP, TCP_KEEPIDLE, keep_alive.idle_s);
  set(IPPROTO_TCP, TCP_KEEPINTVL, keep_alive.interval_s);
  set(IPPROTO_TCP, TCP_KEEPCNT, keep_alive.probes);
}

}  // namespace kvatlas
