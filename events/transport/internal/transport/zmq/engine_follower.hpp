// Follows one worker's ZMQ events. It passes each batch to its rank's EngineStream, asks the replay socket for missed
// batches, and gives the resulting events to a listener. Only the thread of its EngineReader may use it.
#pragma once

#include <vector>

#include "events/engine/engine_stream.hpp"
#include "events/engine/rank_numbering.hpp"
#include "transport/zmq/engine_address.hpp"
#include "transport/zmq/replay_client.hpp"
#include "transport/zmq/socket_turns.hpp"

namespace kvatlas {

struct EngineLink {
  bool connected = false;
  /// Why it is not connected, with the remedy.
  std::string error;
  /// Set if a topic shows that the worker's id or model is wrong. It includes the remedy.
  std::string topic_problem;
  /// Messages that matched no worker, and that came before this worker had received any.
  std::uint64_t unknown_topics = 0;
  std::optional<Time> last_heard;
  /// When the engine was last connected or replayed a batch. It is unset until the first connection.
  std::optional<Time> last_alive;
  /// The engine has been away for so long that its blocks were forgotten. This ends when it is back.
  bool given_up = false;

  Duration away_for(Time now) const { return connected ? Duration() : now - last_alive.value_or(now); }
};

class EngineFollower {
 public:
  /// There is a stream for each rank in the batches. Engines give each rank its own port, so usually there is one.
  static constexpr std::size_t max_streams = 64;

  /// Called for a stream after it has had input, and also several times a second. Stream 0 exists from the start, and
  /// owns the replay socket. A listener must not call the follower or the reader, nor give the stream input.
  using Listener =
      std::function<void(std::size_t index, EngineStream& stream, const EventBatch& events, const EngineLink& link)>;

  /// An engine that has been away for `forget_after` is given up.
  EngineFollower(SourceKey key, EngineAddress address, const EngineOptions& engine, Duration forget_after,
                 SocketTurns& turns, Listener listener);
  ~EngineFollower();

  const SourceKey& key() const { return key_; }
  const EngineAddress& address() const { return address_; }

  /// These act on stream 0 as EngineStream's do.
  std::function<std::string()> begin_checkpoint(std::function<void(EventSink&)> dump) const;
  void await_checkpoint(Time deadline);
  bool restore(std::string_view checkpoint, CheckpointOrigin origin);

  // For the reader.
  void receive(const ZmqMessage& message, Time now);
  void link_lost();
  /// Forgets everything, because the batches so far were another worker's.
  void start_over();
  /// Asks for replays and calls the listener.
  void report(Time now);

  EngineLink link;
  /// The connection that its last message came on.
  std::optional<int> peer;
  /// If it is set, it sees each message from the replay socket before the stream does.
  ZmqHandler replay_tap;

 private:
  struct Lane {
    std::unique_ptr<EngineStream> stream;
    EventBatch events;
  };

  Lane& lane_of(std::optional<std::uint32_t> rank);
  void forget_streams();
  void request_replay(std::uint64_t first_sequence);
  bool read_replay();
  void close_replay();

  const SourceKey key_;
  const EngineAddress address_;
  const EngineOptions engine_;
  const Duration forget_after_;
  SocketTurns& turns_;
  const Listener listener_;
  std::vector<Lane> lanes_;
  std::unique_ptr<ZmqReplayClient> replay_;
  RankNumbering numbering_;
};

}  // namespace kvatlas
