// A batch of an engine's events, as either of its ZMQ sockets delivers it.
#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

namespace kvatlas {

/// A larger frame breaks the connection, which is then made again.
inline constexpr std::size_t max_zmq_frame_bytes = std::size_t{64} << 20;

/// Valid only during the handler's call.
struct ZmqMessage {
  /// The sequence number and the payload are the last two frames in every layout.
  void read_batch(std::string_view sequence_frame, std::string_view payload_frame) {
    if (sequence_frame.size() != sizeof sequence) {
      fault = "a message's sequence number is not 8 bytes long";
      return;
    }
    for (const char byte : sequence_frame) sequence = sequence << 8 | static_cast<std::uint8_t>(byte);
    payload = payload_frame;
  }

  std::string_view topic;
  std::uint64_t sequence = 0;
  std::string_view payload;
  /// Tells the connections of a bound socket apart.
  int peer = -1;
  /// Empty for a well-formed batch. Otherwise it says what was wrong with the frames.
  std::string_view fault;
};

using ZmqHandler = std::function<void(const ZmqMessage&)>;

}  // namespace kvatlas
