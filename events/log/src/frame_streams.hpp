// Turns engines' raw messages into changes of a LogState, for `record --endpoint` and for logs of frames.
// Nothing here is thread-safe.
#pragma once

#include "events/engine/engine_stream.hpp"
#include "events/engine/rank_numbering.hpp"
#include "log_state.hpp"

namespace kvatlas::logs {

/// Completes `key` from a topic, which is either "kv@WORKER@MODEL" or a worker's id. Names that `key` has are kept.
SourceKey named_by_topic(SourceKey key, std::string_view topic);

/// Plays what one rank's EngineStream reports into a LogState: its description, gaps, events and skipped events.
class StreamPlayer {
 public:
  /// Opens the source. This and play() throw as LogState::play() does.
  StreamPlayer(LogState& state, SourceKey key, const EngineOptions& options);

  /// Returns false if the stream has met an undecodable batch since the last call.
  bool play(const EngineStream& stream, const EventBatch& events);
  std::uint32_t rank() const { return events_.source.dp_rank; }

 private:
  LogState& state_;
  LogRecord description_;
  LogRecord events_;
  std::uint64_t gaps_ = 0;
  std::uint64_t undecodable_ = 0;
  std::string problem_;
};

/// Decodes the frames of a raw log. It keeps one stream for each source, and takes the rank from each payload.
class FrameStreams {
 public:
  FrameStreams(LogState& state, const EngineOptions& options) : state_(state), options_(options) {}

  /// Throws DecodeError if the topic makes no valid key or the payload cannot be read, and CatalogFull.
  void live(const LogRecord& frames, Time now);

 private:
  struct Rank {
    Rank(LogState& state, const SourceKey& key, const EngineOptions& options)
        : stream(options), player(state, key, options) {}
    EngineStream stream;
    StreamPlayer player;
  };
  struct Worker {
    std::map<std::uint32_t, Rank> ranks;
    RankNumbering numbering;
  };

  void give(Rank& rank, const LogRecord& frames, Time now);

  LogState& state_;
  const EngineOptions options_;
  /// A worker's key is that of its rank 0.
  std::map<SourceKey, Worker> workers_;
  EventBatch events_;
};

}  // namespace kvatlas::logs
