#include "frame_streams.hpp"

#include "base/log.hpp"
#include "events/engine/topic.hpp"

namespace kvatlas::logs {
namespace {

SourceKey source_of(const LogRecord& frames) {
  SourceKey key = frames.source;
  const NamedTopic named = parse_topic(frames.topic).value_or(NamedTopic{.worker = frames.topic});
  if (key.model.empty()) key.model = named.model;
  if (key.worker.empty()) key.worker = named.worker.empty() ? "0" : named.worker;
  key.dp_rank = batch_rank(frames.payload, key.dp_rank).value_or(key.dp_rank);
  return key;
}

}  // namespace

FrameStream::FrameStream(LogState& state, SourceKey key, const EngineOptions& options, bool can_replay)
    : state_(state),
      stream_(options, can_replay),
      description_{.kind = LogRecord::Kind::source, .source = key, .count_copies = options.counts_copies()},
      events_{.kind = LogRecord::Kind::events, .source = std::move(key)} {
  stream_.describe(description_.info);
  state_.play(description_);
}

void FrameStream::live(std::uint64_t sequence, std::string_view payload, Time now) {
  const std::uint64_t undecodable = stream_.totals().undecodable;
  stream_.live(sequence, payload, now, events_.events);
  pass_on();
  if (stream_.totals().undecodable > undecodable) throw DecodeError(stream_.totals().last_error);
}

void FrameStream::replayed(std::uint64_t sequence, std::string_view payload, Time now) {
  stream_.replayed(sequence, payload, now, events_.events);
  pass_on();
}

std::optional<std::uint64_t> FrameStream::tick(Time now) {
  const auto wanted = stream_.tick(now, events_.events);
  pass_on();
  return wanted;
}

void FrameStream::pass_on() {
  const SourceKey& key = events_.source;
  SourceInfo info = description_.info;
  stream_.describe(info);
  if (info != description_.info) {
    description_.info = info;
    state_.play(description_);
  }
  for (; gaps_ < stream_.totals().gaps; ++gaps_) state_.play({.kind = LogRecord::Kind::gap, .source = key});
  if (!events_.events.empty()) state_.play(events_);
  events_.events.reset();

  stream_.skipped().each([&](std::string_view reason, std::uint64_t count) { state_.set_skipped(key, reason, count); });
  if (std::string problem = stream_.problem(); problem != problem_) {
    problem_ = std::move(problem);
    if (!problem_.empty()) log::warn("worker {}: {}", key.worker, problem_);
  }
}

void FrameStreams::live(const LogRecord& frames, Time now) {
  const std::uint64_t sequence = frames.sequence.value();
  if (can_replay_ && only() != nullptr) return only()->live(sequence, frames.payload, now);

  SourceKey key = source_of(frames);
  EngineOptions options = options_;
  options.kind = frames.engine.value_or(options.kind);
  const auto [found, is_new] = streams_.try_emplace(key, state_, key, options, can_replay_);
  FrameStream& owner = found->second;
  key.dp_rank = 0;
  Ranks& ranks = workers_[key];
  if (is_new) ranks.streams.push_back(&owner);

  if (ranks.numbering.is_shared(sequence, ranks.streams.size()) && batch_rank(frames.payload)) {
    for (FrameStream* other : ranks.streams) {
      if (other != &owner && other->knows_rank()) other->live(sequence, frames.payload, now);
    }
  }
  owner.live(sequence, frames.payload, now);
}

}  // namespace kvatlas::logs
