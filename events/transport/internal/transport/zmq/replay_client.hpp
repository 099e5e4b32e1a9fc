// Asks an engine's replay socket for past batches. Both layouts of the answer are understood. It is not thread-safe,
// and no call blocks.
#pragma once

#include <memory>
#include <string>

#include "transport/zmq/zmq_message.hpp"

namespace kvatlas {

class ZmqReplayClient {
 public:
  /// It connects in the background. Throws std::runtime_error.
  explicit ZmqReplayClient(const std::string& endpoint);
  ~ZmqReplayClient();

  /// Call read() after it. Use a new client if the last answer has not ended, since answers cannot be told apart.
  void request(std::uint64_t first_sequence);
  /// Handles waiting messages, up to a fair share. True if there may be more. The end marker has the sequence number
  /// EngineStream::end_of_replay.
  bool read(const ZmqHandler& handle);
  /// Whether an answer has been asked for and has not ended.
  bool busy() const;
  /// Becomes readable when read() has new work, provided that read() last returned false.
  int descriptor() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
