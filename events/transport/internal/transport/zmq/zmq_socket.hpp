// The two sockets of an engine's event stream. Neither is thread-safe, and no call blocks.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

namespace kvatlas {

/// A larger frame breaks the connection, which is then made again.
inline constexpr std::size_t max_zmq_frame_bytes = std::size_t{64} << 20;
/// The most that waits to be read from one connection. Further batches wait in the kernel and in the engine.
inline constexpr std::size_t max_zmq_queued_bytes = 4 * max_zmq_frame_bytes;

/// Valid only during the handler's call.
struct ZmqMessage {
  std::string_view topic;
  std::uint64_t sequence = 0;
  std::string_view payload;
  /// Tells the connections of a socket apart.
  int peer = -1;
  /// Empty for a well-formed batch. Otherwise it says what was wrong with the frames.
  std::string_view fault;
};

using ZmqHandler = std::function<void(const ZmqMessage&)>;

/// Throws std::invalid_argument unless it has the form tcp://HOST:PORT or ipc://PATH. Only a bound host may be `*`.
void check_zmq_endpoint(const std::string& endpoint, bool bind);

/// Receives every topic of an engine's PUB socket. It connects in the background, and again whenever the link breaks.
class ZmqSubscriber {
 public:
  /// Throws std::invalid_argument for a malformed endpoint, and std::runtime_error if it cannot be bound.
  ZmqSubscriber(const std::string& endpoint, bool bind);
  ~ZmqSubscriber();

  /// Handles waiting messages, up to a fair share. True if there may be more.
  bool read(const ZmqHandler& handle);
  /// Brings connected() up to date, and returns through `lost` each peer that has gone. Call it a few times a second.
  void watch(const std::function<void(int peer)>& lost = {});

  bool connected() const;
  /// Why nothing is connected, with the remedy; empty while something is.
  std::string problem() const;
  /// Becomes readable when read() has new work, provided that read() last returned false.
  int descriptor() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// Asks an engine's replay socket for past batches. Both layouts of the answer are understood.
class ZmqReplayClient {
 public:
  /// Throws as ZmqSubscriber does.
  explicit ZmqReplayClient(const std::string& endpoint);
  ~ZmqReplayClient();

  /// Call read() after it. Use a new client if the last answer has not ended, since answers cannot be told apart.
  void request(std::uint64_t first_sequence);
  /// As ZmqSubscriber::read(). The end marker has the sequence number EngineStream::end_of_replay.
  bool read(const ZmqHandler& handle);
  /// Whether an answer has been asked for and has not ended.
  bool busy() const;
  int descriptor() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
