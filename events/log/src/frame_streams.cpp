#include "frame_streams.hpp"

#include <utility>

#include "base/log.hpp"
#include "events/engine/topic.hpp"

namespace kvatlas::logs {

SourceKey named_by_topic(SourceKey key, std::string_view topic) {
  const NamedTopic named = parse_topic(topic).value_or(NamedTopic{.worker = topic});
  if (key.model.empty()) key.model = named.model;
  if (key.worker.empty()) key.worker = named.worker.empty() ? "0" : named.worker;
  return key;
}

StreamPlayer::StreamPlayer(LogState& state, SourceKey key, const EngineOptions& options)
    : state_(state),
      description_{.kind = LogRecord::Kind::source, .source = key, .count_copies = options.counts_copies()},
      events_{.kind = LogRecord::Kind::events, .source = std::move(key)} {
  EngineStream(options).describe(description_.info);
  state_.play(description_);
}

bool StreamPlayer::play(const EngineStream& stream, const EventBatch& events) {
  const SourceKey& key = events_.source;
  SourceInfo info = description_.info;
  stream.describe(info);
  if (info != description_.info) {
    description_.info = info;
    state_.play(description_);
  }
  for (; gaps_ < stream.totals().gaps; ++gaps_) state_.play({.kind = LogRecord::Kind::gap, .source = key});
  events_.events = events;
  if (!events.empty()) state_.play(events_);

  stream.skipped().each([&](std::string_view reason, std::uint64_t count) { state_.set_skipped(key, reason, count); });
  if (std::string problem = stream.problem(); problem != problem_) {
    problem_ = std::move(problem);
    if (!problem_.empty()) log::warn("worker {}: {}", key.worker, problem_);
  }
  return std::exchange(undecodable_, stream.totals().undecodable) == stream.totals().undecodable;
}

void FrameStreams::live(const LogRecord& frames, Time now) {
  SourceKey key = named_by_topic(frames.source, frames.topic);
  state_.check(key);
  const std::uint32_t recorded_rank = std::exchange(key.dp_rank, 0);
  auto& [ranks, numbering] = workers_[key];
  key.dp_rank = batch_rank(frames.payload, recorded_rank).value_or(recorded_rank);
  EngineOptions options = options_;
  options.kind = frames.engine.value_or(options.kind);
  Rank& owner = ranks.try_emplace(key.dp_rank, state_, key, options).first->second;

  if (numbering.is_shared(frames.sequence.value(), ranks.size()) && batch_rank(frames.payload)) {
    for (auto& [number, other] : ranks) {
      if (&other != &owner && other.stream.rank()) give(other, frames, now);
    }
  }
  give(owner, frames, now);
}

void FrameStreams::give(Rank& rank, const LogRecord& frames, Time now) {
  events_.reset();
  rank.stream.live(frames.sequence.value(), frames.payload, now, events_);
  if (!rank.player.play(rank.stream, events_)) throw DecodeError(rank.stream.totals().last_error);
}

}  // namespace kvatlas::logs
