// Turns engines' raw messages into changes of a LogState, for `record --endpoint` and for logs of frames.
#pragma once

#include "events/engine/engine_stream.hpp"
#include "events/engine/rank_numbering.hpp"
#include "log_state.hpp"

namespace kvatlas::logs {

/// Follows one engine rank.
class FrameStream {
 public:
  /// Opens the source, and throws as LogState::play() does.
  FrameStream(LogState& state, SourceKey key, const EngineOptions& options, bool can_replay);

  // As EngineStream's, but live() throws DecodeError for a payload that it cannot read.
  void live(std::uint64_t sequence, std::string_view payload, Time now);
  void replayed(std::uint64_t sequence, std::string_view payload, Time now);
  std::optional<std::uint64_t> tick(Time now);
  void link_lost() { stream_.link_lost(); }
  bool knows_rank() const { return stream_.rank().has_value(); }

 private:
  void pass_on();

  LogState& state_;
  EngineStream stream_;
  LogRecord description_;
  LogRecord events_;
  std::uint64_t gaps_ = 0;
  std::string problem_;
};

/// Tells the streams in records of frames apart. What a record does not say comes from its topic, which is
/// "kv@WORKER@MODEL" or a worker's id, and the rank comes from its payload.
class FrameStreams {
 public:
  /// A replay socket belongs to one rank, so with `can_replay` every message is taken to be of the first stream.
  FrameStreams(LogState& state, const EngineOptions& options, bool can_replay = false)
      : state_(state), options_(options), can_replay_(can_replay) {}

  /// Throws DecodeError if the topic makes no valid key or the payload cannot be read, and CatalogFull.
  void live(const LogRecord& frames, Time now);

  /// Null unless exactly one stream has been heard.
  FrameStream* only() { return streams_.size() == 1 ? &streams_.begin()->second : nullptr; }

 private:
  /// The ranks of one worker that have been heard.
  struct Ranks {
    std::vector<FrameStream*> streams;
    RankNumbering numbering;
  };

  LogState& state_;
  const EngineOptions options_;
  const bool can_replay_;
  std::map<SourceKey, FrameStream> streams_;
  /// By the key of rank 0.
  std::map<SourceKey, Ranks> workers_;
};

}  // namespace kvatlas::logs
