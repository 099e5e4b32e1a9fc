// Engines give no epoch, so a run is known by its batches. Every replay starts at the last batch that was applied, the
// anchor: if that comes back with other bytes, the engine has restarted, however far its new run has counted.
#include "events/engine/engine_stream.hpp"

#include <fmt/core.h>

#include <map>
#include <utility>

#include "base/decode_error.hpp"
#include "events/block_hashing.hpp"
#include "events/engine/checkpoint.hpp"
#include "events/learning/cache_learner.hpp"
#include "replay_schedule.hpp"

namespace kvatlas {
namespace {

// A payload starts with its timestamp, so its ends identify it as well as the whole would.
std::uint64_t fingerprint_of(std::string_view payload) {
  constexpr std::size_t end_bytes = 128;
  const std::string_view tail = payload.substr(payload.size() - std::min(payload.size(), end_bytes));
  return hash_bytes(tail, hash_bytes(payload.substr(0, end_bytes), payload.size()));
}

std::size_t cost_of(std::string_view payload) { return payload.size() + 128; }

}  // namespace

class EngineStream::Impl {
 public:
  Impl(const EngineOptions& engine, bool can_replay) : options(engine), normaliser(engine), can_replay_(can_replay) {
    doubt();
  }

  void live(std::uint64_t sequence, std::string_view payload, Time now, EventBatch& out) {
    if (sequence == end_of_replay) return undecodable("a live batch has the number of a replay's end marker");
    if (await_until) {
      awaited_.emplace_back(sequence, payload);
      awaited_bytes_ += cost_of(payload);
      if (awaited_bytes_ > max_held_bytes) stop_waiting(now, out);
      return;
    }
    const bool went_back = last_live_ >= sequence;
    const bool past = sequence < position.next_sequence;
    const std::optional<bool> same = is_same(sequence, payload);
    // A replay may be ahead of the event socket by more batches than are remembered.
    if (same.value_or(past && !went_back && can_replay_ && trust_ == Trust::checked)) {
      if (past) confirm(out);
      if (went_back) skipped.add(Skip::duplicate);
      if (!went_back) last_live_ = sequence;
      return;
    }
    if (same || went_back || past) {
      drop_held();
      restart(fmt::format("its sequence number went back to {}", sequence), out);
    }
    last_live_ = sequence;

    if (sequence == position.next_sequence && !(trust_ == Trust::checking && has_anchor())) {
      if (trust_ != Trust::checked) assume_same_run(out);
      apply(payload, out);
      drain(out);
      if (held_.empty() && !catching_up_) schedule_.live_batch(now);
      return;
    }
    if (sequence > position.next_sequence && held_.empty() && has_anchor()) ++totals.gaps;
    hold(sequence, payload);
    schedule_.ask_soon();
    if (!can_replay_ || held_bytes_ > max_held_bytes) give_up(now, out);
  }

  void replayed(std::uint64_t sequence, std::string_view payload, Time now, EventBatch& out) {
    if (!schedule_.asking()) return;
    schedule_.heard(now);
    replay_silent = false;
    const bool first = !std::exchange(answered_, true);
    if (sequence == end_of_replay) return end_replay(first, now, out);
    if (sequence < position.next_sequence) {
      const std::optional<bool> same = is_same(sequence, payload);
      if (same == true) confirm(out);
      if (same == false) restart(fmt::format("its batch {} is not the one that was applied", sequence), out);
      return;
    }
    // The buffer may start later than was asked. With no block to lose, there is no need to ask again.
    if (first && !has_anchor()) skip_to(held_.empty() ? sequence : std::min(sequence, held_.begin()->first), out);
    drain(out);
    if (sequence == position.next_sequence && trust_ == Trust::checked) {
      apply(payload, out);
      drain(out);
      catching_up_ = true;
      schedule_.progressed();
    } else if (sequence >= position.next_sequence && held_bytes_ < max_held_bytes / 2) {
      hold(sequence, payload);
    }
  }

  std::optional<std::uint64_t> tick(Time now, EventBatch& out) {
    if (await_until && now >= *await_until) stop_waiting(now, out);
    if (await_until || !can_replay_) return std::nullopt;
    if (schedule_.timed_out(now) && !schedule_.try_again()) {
      replay_silent = !answered_;
      give_up(now, out);
    }
    if (!schedule_.due(now)) return std::nullopt;
    schedule_.ask(now);
    answered_ = false;
    return position.next_sequence - (has_anchor() ? 1 : 0);
  }

  // What is held may be of a run that has ended. If it is not, the replay brings it again.
  void doubt() {
    drop_held();
    trust_ = can_replay_ ? Trust::checking : Trust::unchecked;
    schedule_.start_over();
  }

  void undecodable(std::string why) {
    ++totals.undecodable;
    totals.last_error = std::move(why);
  }

  bool restore(std::string_view bytes, CheckpointOrigin origin, Time now, EventBatch& out) {
    bool useful = false;
    if (!bytes.empty()) {
      Checkpoint checkpoint = decode_checkpoint(bytes, options);
      useful = knows_less_than(checkpoint.position);
      if (useful) adopt(std::move(checkpoint), origin, out);
    }
    stop_waiting(now, out);
    return useful;
  }

  StreamState state() const {
    if (await_until || trust_ == Trust::checking || !held_.empty() || catching_up_) return StreamState::recovering;
    return trust_ == Trust::checked && position.complete ? StreamState::exact : StreamState::partial;
  }

  bool has_anchor() const { return !position.fingerprints.empty(); }

  const EngineOptions options;
  Normaliser normaliser;
  CacheLearner learner{normaliser.state()};
  StreamPosition position;
  StreamTotals totals;
  SkipCounts skipped;
  std::optional<Time> await_until;
  /// A file's blocks, until the engine has borne them out.
  std::optional<EventBatch> withheld;
  std::vector<Inference> withheld_inferences;
  bool replay_silent = false;

 private:
  /// Whether the engine is still in the run that the position belongs to.
  enum class Trust : std::uint8_t { checked, checking, unchecked };

  // Nothing if no batch with this number is remembered.
  std::optional<bool> is_same(std::uint64_t sequence, std::string_view payload) const {
    if (sequence >= position.next_sequence) {
      const auto found = held_.find(sequence);
      return found == held_.end() ? std::nullopt : std::optional(found->second == payload);
    }
    const auto known = fingerprint_at(sequence);
    return known ? std::optional(*known == fingerprint_of(payload)) : std::nullopt;
  }

  std::optional<std::uint64_t> fingerprint_at(std::uint64_t sequence) const {
    const std::size_t count = position.fingerprints.size();
    if (sequence >= position.next_sequence || position.next_sequence - sequence > count) return std::nullopt;
    return position.fingerprints[count - (position.next_sequence - sequence)];
  }

  void apply(std::string_view payload, EventBatch& out) {
    const std::uint64_t sequence = position.next_sequence++;
    if (position.fingerprints.size() == StreamPosition::max_fingerprints) position.fingerprints.pop_front();
    position.fingerprints.push_back(fingerprint_of(payload));
    ++totals.batches;
    const auto rank = batch_rank(payload, position.rank);
    if (!position.rank) position.rank = rank;
    if (rank && rank != position.rank) return skipped.add(Skip::other_rank);

    const std::uint64_t clears = normaliser.clears();
    const std::uint64_t malformed = normaliser.skipped()[Skip::malformed_event];
    try {
      normaliser.read(payload, out);
    } catch (const DecodeError& error) {
      position.complete = false;
      return undecodable(fmt::format("batch {}: {}", sequence, error.what()));
    }
    if (normaliser.clears() != clears) position.complete = true;
    if (normaliser.skipped()[Skip::malformed_event] != malformed) position.complete = false;
  }

  void hold(std::uint64_t sequence, std::string_view payload) {
    if (held_.try_emplace(sequence, payload).second) held_bytes_ += cost_of(payload);
  }

  void drop_held() {
    held_.clear();
    held_bytes_ = 0;
  }

  void drain(EventBatch& out) {
    while (trust_ == Trust::checked && !held_.empty() && held_.begin()->first <= position.next_sequence) {
      const auto batch = held_.extract(held_.begin());
      held_bytes_ -= cost_of(batch.mapped());
      if (batch.key() == position.next_sequence) apply(batch.mapped(), out);
    }
  }

  void play_withheld(EventBatch& out) {
    std::exchange(withheld, std::nullopt)->play(out);
    learner.restore(std::exchange(withheld_inferences, {}));
  }

  void confirm(EventBatch& out) {
    trust_ = Trust::checked;
    if (withheld) play_withheld(out);
    drain(out);
  }

  // The next batch has the very number that is due. That is good evidence after a moment, but not after a file's age.
  void assume_same_run(EventBatch& out) {
    if (withheld) position.complete = false;
    confirm(out);
  }

  void forget_blocks(EventBatch& out) {
    if (has_anchor()) out.cleared();
    normaliser.forget_blocks();
    position.fingerprints.clear();
    withheld.reset();
    trust_ = Trust::checked;
  }

  void skip_to(std::uint64_t sequence, EventBatch& out) {
    if (sequence > position.next_sequence) {
      totals.last_error = fmt::format("batches {} to {} were missed and {}", position.next_sequence, sequence - 1,
                                      can_replay_ ? "could not be replayed" : "there is no replay endpoint");
      position.complete = false;
    }
    forget_blocks(out);
    position.next_sequence = sequence;
  }

  void restart(const std::string& evidence, EventBatch& out) {
    ++totals.restarts;
    totals.last_error = "the engine restarted: " + evidence;
    // What was held after a broken link is of the new run.
    if (trust_ == Trust::checked) drop_held();
    forget_blocks(out);
    normaliser.forget_engine();
    position.next_sequence = 0;
    position.complete = true;
    last_live_.reset();
    catching_up_ = false;
    schedule_.start_over();
    if (can_replay_) trust_ = Trust::checking;
  }

  void end_replay(bool empty, Time now, EventBatch& out) {
    if (empty && has_anchor() && trust_ != Trust::checked) {
      return restart(fmt::format("it has not yet reached batch {}", position.next_sequence - 1), out);
    }
    if (!has_anchor()) confirm(out);
    if (held_.empty()) {
      if (std::exchange(catching_up_, false)) ++totals.recoveries;
      schedule_.rest(now);
    } else if (!schedule_.try_again()) {
      give_up(now, out);
    }
  }

  void give_up(Time now, EventBatch& out) {
    if (can_replay_ && state() == StreamState::recovering) ++totals.failed_recoveries;
    if (trust_ == Trust::checking) trust_ = Trust::unchecked;
    if (!held_.empty() && held_.begin()->first == position.next_sequence) {
      if (has_anchor()) position.complete = false;
      // A replay that starts just after the anchor is no evidence: a new run's buffer passes that place too.
      answered_ ? forget_blocks(out) : confirm(out);
      drain(out);
    }
    while (!held_.empty()) {
      skip_to(held_.begin()->first, out);
      drain(out);
    }
    catching_up_ = false;
    schedule_.rest(now);
  }

  bool knows_less_than(const StreamPosition& other) const {
    if (!has_anchor()) return state() != StreamState::exact;
    if (position.complete || !other.complete) return false;
    if (!can_replay_ && other.next_sequence < position.next_sequence) return false;
    return fingerprint_at(other.next_sequence - 1).value_or(other.fingerprints.back()) == other.fingerprints.back();
  }

  void adopt(Checkpoint checkpoint, CheckpointOrigin origin, EventBatch& out) {
    const bool same_run = trust_ == Trust::checked && checkpoint.position.next_sequence == position.next_sequence;
    forget_blocks(out);
    position = std::move(checkpoint.position);
    normaliser.state() = std::move(checkpoint.normaliser);
    withheld = std::move(checkpoint.blocks);
    withheld_inferences = std::move(checkpoint.inferences);
    if (origin == CheckpointOrigin::sibling) play_withheld(out);
    doubt();
    if (same_run) confirm(out);
  }

  void stop_waiting(Time now, EventBatch& out) {
    await_until.reset();
    awaited_bytes_ = 0;
    for (const auto& [sequence, payload] : std::exchange(awaited_, {})) live(sequence, payload, now, out);
  }

  const bool can_replay_;
  Trust trust_ = Trust::unchecked;
  ReplaySchedule schedule_;
  /// Whether the open request has had any answer.
  bool answered_ = false;
  /// A replay has brought new batches and has not ended.
  bool catching_up_ = false;
  std::optional<std::uint64_t> last_live_;
  std::map<std::uint64_t, std::string> held_;
  std::size_t held_bytes_ = 0;
  std::vector<std::pair<std::uint64_t, std::string>> awaited_;
  std::size_t awaited_bytes_ = 0;
};

EngineStream::EngineStream(const EngineOptions& options, bool can_replay)
    : impl_(std::make_unique<Impl>(options, can_replay)) {}
EngineStream::~EngineStream() = default;

void EngineStream::live(std::uint64_t sequence, std::string_view payload, Time now, EventBatch& out) {
  impl_->live(sequence, payload, now, out);
}

void EngineStream::replayed(std::uint64_t sequence, std::string_view payload, Time now, EventBatch& out) {
  impl_->replayed(sequence, payload, now, out);
}

std::optional<std::uint64_t> EngineStream::tick(Time now, EventBatch& out) { return impl_->tick(now, out); }

void EngineStream::learn(PromptInbox& prompts, const EventBatch& applied, Time now, const EditCache& edit) {
  CacheLearner& learner = impl_->learner;
  learner.take_reports(prompts);
  if (state() == StreamState::exact && learner.is_idle()) return;
  learner.learn(applied, now, edit);
  if (learner.inferred().size() > 0) impl_->position.complete = false;
}

void EngineStream::link_lost() { impl_->doubt(); }
void EngineStream::undecodable(std::string why) { impl_->undecodable(std::move(why)); }
void EngineStream::skip(Skip reason) { impl_->skipped.add(reason); }

std::function<std::string()> EngineStream::begin_checkpoint(std::function<void(EventSink&)> dump) const {
  if (!impl_->has_anchor() || impl_->withheld) return [] { return std::string(); };
  return kvatlas::begin_checkpoint(impl_->options, impl_->position, impl_->normaliser.state(),
                                   impl_->learner.inferred(), std::move(dump));
}

void EngineStream::await_checkpoint(Time deadline) { impl_->await_until = deadline; }

bool EngineStream::restore(std::string_view checkpoint, CheckpointOrigin origin, Time now, EventBatch& out) {
  return impl_->restore(checkpoint, origin, now, out);
}

void EngineStream::describe(SourceInfo& info) const {
  impl_->normaliser.describe(info);
  info.history_complete = state() == StreamState::exact;
}

StreamState EngineStream::state() const { return impl_->state(); }
std::optional<std::uint32_t> EngineStream::rank() const { return impl_->position.rank; }
const StreamTotals& EngineStream::totals() const { return impl_->totals; }
SkipCounts EngineStream::skipped() const { return impl_->skipped + impl_->normaliser.skipped(); }

std::string EngineStream::problem() const {
  std::string problem = impl_->normaliser.problem();
  if (problem.empty() && impl_->replay_silent) {
    return "the engine's replay socket does not answer, so lost batches cannot be fetched; check the replay endpoint";
  }
  return problem;
}

}  // namespace kvatlas
