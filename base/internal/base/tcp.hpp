// The settings that every long-lived TCP connection of the project needs.
#pragma once

namespace kvatlas {

/// An idle peer sends nothing, so only probes show that its machine has vanished.
struct KeepAlive {
  int idle_s;
  int interval_s;
  int probes;
};

/// Turns off Nagle's delay, and turns on the probes. It does no harm to a socket that is not TCP.
void tune_tcp(int descriptor, KeepAlive keep_alive);

}  // namespace kvatlas
