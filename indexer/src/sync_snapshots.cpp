// When a stream is asked for a snapshot, and what its answer does.
#include <algorithm>
#include <utility>

#include "indexer/sync.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

constexpr Duration first_back_off = 50ms;
// Short, because a request costs little and a source should be exact within three heartbeats of a fault's end.
constexpr Duration longest_back_off = 800ms;
// After this long without an attempt, the next one starts afresh.
constexpr Duration back_off_forgotten_after = 5s;

}  // namespace

bool Sync::wants_snapshot(const Stream& stream) const {
  if (stream.removed || !stream.heard_since_asked || !broker_answers_ || silent(stream)) return false;
  const Claim& claim = *stream.claim;
  if (claim.followed != &stream) return !stream.rival || claim.followed == nullptr || silent(*claim.followed);
  if (!claim.source->trimmed()) return !stream.verified;
  // Its blocks would only be forgotten again, so wait for room, unless it may hold stale ones or has them all.
  return catalog_has_room_ || stream.lost_events || stream.verified;
}

void Sync::consider(Stream& stream, Time now) {
  if (stream.recovery || stream.queued || now < stream.not_before || !wants_snapshot(stream)) return;
  stream.queued = true;
  queue_.push_back(stream.epoch);
}

void Sync::start_recoveries(Time now) {
  while (!queue_.empty() && recovering_.size() < options_.max_concurrent_recoveries) {
    const auto found = streams_.find(queue_.front());
    queue_.pop_front();
    if (found == streams_.end()) continue;
    Stream& stream = found->second;
    if (!std::exchange(stream.queued, false) || !wants_snapshot(stream)) continue;
    stream.recovery.emplace(wire::SnapshotRequest{stream.epoch, {.attempt = random_()}, stream.sequence}, options_);
    recovering_.insert(stream.epoch);
    stream.heard_since_asked = false;
    take_step(stream, Recovery::Step::ask, now);
  }
}

void Sync::end_recovery(Stream& stream) {
  if (!stream.recovery) return;
  stream.recovery.reset();
  recovering_.erase(stream.epoch);
}

// The jitter keeps replicas that saw the same fault from asking at the same moment.
void Sync::back_off(Stream& stream, Time now) {
  if (now - stream.not_before > back_off_forgotten_after) stream.attempts = 0;
  const Duration wait = std::min<Duration>(first_back_off * (1 << stream.attempts), longest_back_off);
  if (wait < longest_back_off) ++stream.attempts;
  stream.not_before = now + wait / 2 + Duration(random_() % (wait / 2).count());
}

void Sync::take_step(Stream& stream, Recovery::Step step, Time now) {
  if (step == Recovery::Step::ask) ask_(stream.epoch, stream.recovery->ask(now));
  if (step != Recovery::Step::failed) return;
  const std::string reason = stream.recovery->failure();
  end_recovery(stream);
  back_off(stream, now);
  Claim& claim = *stream.claim;
  if (claim.followed != &stream) return;
  stream.failing = true;
  // A false hit is worse than a miss. Without a snapshot, what the lost events may have removed has to go.
  if (broker_answers_ && std::exchange(stream.lost_events, false)) {
    claim.source->clear();
    if (observer_ != nullptr) observer_->replaced(*claim.source);
  }
  report(claim, [&](FeedStatus& status) {
    ++status.failed_recoveries;
    status.last_error = reason;
  });
}

void Sync::on_chunk(Stream& stream, const wire::Message& chunk, Time now) {
  if (!stream.recovery || !stream.recovery->expects(chunk)) return;
  Claim& claim = *stream.claim;
  if (stream.replaced && claim.followed != nullptr && !silent(*claim.followed)) {
    stream.rival = true;
    end_recovery(stream);
    return report(claim);
  }
  const Recovery::Step step = stream.recovery->on_chunk(chunk);
  if (step == Recovery::Step::complete) return swap_in(stream, chunk, now);
  take_step(stream, step, now);
}

void Sync::swap_in(Stream& stream, const wire::Message& last_chunk, Time now) {
  Recovery recovery = std::move(*stream.recovery);
  end_recovery(stream);
  back_off(stream, now);
  Claim& claim = *stream.claim;
  if (claim.followed != &stream) {
    if (claim.followed != nullptr) claim.followed->replaced = true;
    if (!adopt(stream, last_chunk.info)) return;
  } else if (last_chunk.sequence >= stream.sequence) {
    describe(stream, last_chunk.info);
  }

  // The batches that came meanwhile go in with the snapshot, so that no lookup sees the source go back in time.
  EventBatch& events = recovery.snapshot();
  std::uint64_t sequence = last_chunk.sequence;
  std::optional<wire::Proof> proof = last_chunk.proof;
  bool whole = true;
  for (auto held = recovery.held().upper_bound(sequence); held != recovery.held().end(); ++held) {
    whole &= held->first == std::exchange(sequence, held->first) + 1;
    wire::unpack_events(held->second.events, events);
    proof = held->second.proof;
  }
  claim.source->replace(events);
  if (observer_ != nullptr) observer_->replaced(*claim.source);

  stream.failing = false;
  stream.mid_batch = !proof;
  stream.verified = whole && sequence >= stream.sequence;
  stream.lost_events = !stream.verified;
  if (sequence >= stream.sequence) verify(stream, proof);
  stream.sequence = std::max(stream.sequence, sequence);
  report(claim, [&](FeedStatus& status) {
    ++status.recoveries;
    status.last_heard = now;
  });
}

}  // namespace kvatlas
