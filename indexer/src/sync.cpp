#include "indexer/sync.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <ranges>
#include <utility>

#include "base/decode_error.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

constexpr std::size_t max_streams_for_a_key = 8;
constexpr std::size_t max_remembered_fates = 1 << 16;
constexpr Duration sweep_interval = 100ms;
// A longer step between ticks means that this process was paused, which is no fault of the sources.
constexpr Duration longest_tick = 250ms;
// A publisher that never answers is followed all the same once its heartbeats have gone on for this long.
constexpr Duration follow_unanswering_after = 900ms;

}  // namespace

Sync::Sync(Catalog& catalog, SyncOptions options, std::uint64_t seed, Ask ask, SyncObserver* observer)
    : catalog_(catalog), options_(std::move(options)), random_(seed), ask_(std::move(ask)), observer_(observer) {}

void Sync::receive(std::string_view bytes, Time now) {
  Stream* stream = nullptr;
  try {
    if (!wire::decode(bytes, message_)) {
      const std::optional<wire::FetchReply> reply = wire::decode_fetch_reply(bytes);
      if (reply && options_.on_fetch_reply) options_.on_fetch_reply(reply->id, reply->result, now);
      return;
    }
    if (!options_.models.empty() && std::ranges::count(options_.models, message_.source.model) == 0) return;
    stream = stream_of(message_);
    if (stream == nullptr) return;
    if (message_.kind == wire::Kind::goodbye) return on_goodbye(*stream);
    stream->last_heard = clock_;
    stream->heard_since_asked = true;
    stream->blocks_forgotten = false;
    if (stream->removed || stream->said_goodbye) {
      ++totals_.late;
      return;
    }
    Claim& claim = *stream->claim;
    if (claim.source && claim.source->closed()) claim = {.streams = std::move(claim.streams)};
    if (message_.kind != wire::Kind::batch && message_.wants_prompts) offer_prompts(*stream);
    if (message_.kind == wire::Kind::batch) on_batch(*stream, message_, now);
    if (message_.kind == wire::Kind::heartbeat) on_heartbeat(*stream, message_, now);
    if (message_.kind == wire::Kind::snapshot_chunk) on_chunk(*stream, message_, now);
    consider(*stream, now);
  } catch (const DecodeError& error) {
    if (stream != nullptr && stream->claim->source) {
      report(*stream->claim, [&](FeedStatus& status) {
        ++status.undecodable;
        status.last_error = error.what();
      });
    } else {
      ++totals_.undecodable;
      totals_.last_error = error.what();
    }
  }
  start_recoveries(now);
}

void Sync::refuse(std::string reason) {
  ++totals_.refused;
  totals_.last_error = std::move(reason);
}

Sync::Stream* Sync::stream_of(const wire::Message& message) {
  if (const auto found = streams_.find(message.epoch); found != streams_.end()) {
    if (found->second.key != message.source) throw DecodeError("two sources use one epoch");
    return &found->second;
  }
  const auto fate = fates_.find(message.epoch);
  if (message.kind == wire::Kind::snapshot_chunk || (fate != fates_.end() && fate->second == Fate::ended)) {
    ++totals_.late;
    return nullptr;
  }
  if (streams_.size() >= 2 * catalog_.limits().max_sources + max_streams_for_a_key) {
    refuse(fmt::format("the limit of {} workers and ranks is reached", catalog_.limits().max_sources));
    return nullptr;
  }
  Claim& claim = claims_[message.source];
  Stream& stream = streams_.try_emplace(message.epoch, Stream{message.epoch, message.source, &claim}).first->second;
  stream.first_heard = stream.last_heard = clock_;
  stream.must_answer = fate != fates_.end();
  if (claim.streams.size() >= max_streams_for_a_key) {
    const auto age = [&](const Stream* other) { return std::pair(other == claim.followed, other->last_heard); };
    drop(**std::ranges::min_element(claim.streams, {}, age));
  }
  claim.streams.push_back(&stream);
  return &stream;
}

void Sync::on_batch(Stream& stream, const wire::Message& batch, Time now) {
  events_.reset();
  wire::unpack_events(batch.events, events_);
  if (stream.recovery) take_step(stream, stream.recovery->on_batch(batch), now);
  if (batch.sequence <= stream.sequence) return;
  const bool gap = batch.sequence != std::exchange(stream.sequence, batch.sequence) + 1;
  Claim& claim = *stream.claim;
  if (claim.followed != &stream) return;
  // Even after a gap the batch is applied, so that scores stay fresh while the snapshot comes.
  if (gap) note_gap(stream);
  claim.source->apply(events_);
  if (observer_ != nullptr) observer_->applied(*claim.source, events_);
  stream.mid_batch = !batch.proof;
  verify(stream, batch.proof);
  report(claim, [&](FeedStatus& status) {
    ++status.batches;
    status.last_heard = status.last_event = now;
  });
}

void Sync::on_heartbeat(Stream& stream, const wire::Message& heartbeat, Time now) {
  if (heartbeat.sequence < stream.sequence) return;
  const bool gap = std::exchange(stream.sequence, heartbeat.sequence) != heartbeat.sequence;
  Claim& claim = *stream.claim;
  if (claim.followed == &stream) {
    if (gap) note_gap(stream);
    describe(stream, heartbeat.info);
  } else {
    const bool vacant = claim.followed == nullptr || silent(*claim.followed);
    const bool newborn = claim.followed == nullptr && heartbeat.sequence == 0;  // nothing to ask for
    const bool lasting = vacant && clock_ - stream.first_heard >= follow_unanswering_after;
    if (!(newborn || lasting) || stream.must_answer || stream.replaced || !adopt(stream, heartbeat.info)) return;
  }
  stream.mid_batch = false;
  verify(stream, heartbeat.proof);
  report(claim, [&](FeedStatus& status) { status.last_heard = now; });
}

void Sync::offer_prompts(Stream& stream) {
  if (stream.prompt_listener) return;
  stream.prompt_listener = std::make_shared<const PromptListener>(
      [ask = ask_, epoch = stream.epoch](const PromptReport& report) { ask(epoch, wire::encode_report(report)); });
  if (stream.claim->followed == &stream) stream.claim->source->set_prompt_listener(stream.prompt_listener);
}

void Sync::note_gap(Stream& stream) {
  stream.verified = false;
  stream.lost_events = true;
  report(*stream.claim, [](FeedStatus& status) { ++status.gaps; });
  if (observer_ != nullptr) observer_->gap(*stream.claim->source);
}

void Sync::verify(Stream& stream, const std::optional<wire::Proof>& proof) {
  if (!proof) return;
  CatalogSource& source = *stream.claim->source;
  const SourceCounts counts = source.counts();
  const wire::Proof own{counts.digest, counts.blocks[0] + counts.blocks[1] + counts.blocks[2] + counts.resume_points};
  // The digest does not cover ancestors that have gone, so a source that once was wrong stays in doubt until it has
  // been built anew, even if it matches again.
  const bool matches = own == *proof && counts.orphan_blocks == 0 && !stream.lost_events;
  const bool was_verified = std::exchange(stream.verified, matches);
  if (stream.verified) {
    stream.failing = false;
    if (!source.trimmed()) end_recovery(stream);
  } else if (was_verified && !source.trimmed()) {
    stream.lost_events = true;
    source.update_status([](FeedStatus& status) { ++status.digest_mismatches; });
  }
}

// Makes the source follow this stream, from empty.
bool Sync::adopt(Stream& stream, const SourceInfo& info) {
  Claim& claim = *stream.claim;
  if (claim.source) {
    claim.source->clear();
    claim.source->update_status([](FeedStatus& status) { ++status.restarts; });
    if (observer_ != nullptr) observer_->replaced(*claim.source);
  } else {
    const auto other = catalog_.find(stream.key);
    if (other && other->feed() != FeedKind::none && other->feed() != FeedKind::nats) {
      refuse(fmt::format("worker {} publishes on NATS, but already has a {} feed; keep one of the two",
                         stream.key.worker, to_string(other->feed())));
      return false;
    }
    try {
      claim.source = catalog_.open(stream.key, FeedKind::nats);
    } catch (const CatalogFull& full) {
      refuse(full.what());
      return false;
    }
  }
  close_mistaken_ranks(stream, info);
  // From here on, only an answer to a later request can show that another stream lives.
  for (Stream* other : claim.streams) {
    if (other != &stream) end_recovery(*other);
  }
  claim.followed = &stream;
  claim.source->set_prompt_listener(stream.prompt_listener);
  claim.source->set_order_outlet(
      std::make_shared<const OrderOutlet>([ask = ask_, epoch = stream.epoch](std::uint64_t id, FetchOrder order) {
        ask(epoch, wire::encode(wire::NumberedOrder{id, std::move(order)}));
      }));
  stream.replaced = stream.rival = stream.verified = stream.lost_events = false;
  claim.source->set_info(info);
  stream.history_complete = info.history_complete;
  report(claim);
  if (observer_ != nullptr) observer_->described(*claim.source);
  return true;
}

void Sync::describe(Stream& stream, const SourceInfo& info) {
  CatalogSource& source = *stream.claim->source;
  SourceInfo old = source.info();
  if (old == info) return;
  source.set_info(info);
  stream.history_complete = info.history_complete;
  old.rates = info.rates;
  old.running_requests = info.running_requests;
  old.waiting_requests = info.waiting_requests;
  if (old != info && observer_ != nullptr) observer_->described(source);
}

void Sync::report(const Claim& claim, const std::function<void(FeedStatus&)>& change) const {
  if (!claim.source) return;
  const Stream& stream = *claim.followed;
  const bool trimmed = claim.source->trimmed();
  claim.source->update_status([&](FeedStatus& status) {
    status.silent = silent(stream);
    status.said_goodbye = stream.said_goodbye;
    status.connected = broker_answers_ && !status.silent;
    status.duplicate = std::ranges::any_of(claim.streams, [&](const Stream* s) { return s->rival && !silent(*s); });
    // A trimmed source cannot match its proof, and is not waiting for a snapshot either.
    const bool resting = trimmed && !stream.recovery;
    if (status.connected && stream.verified && !stream.mid_batch) {
      status.state = stream.history_complete ? SyncState::exact : SyncState::partial;
      if (status.undecodable == 0) status.last_error.clear();
    } else {
      status.state = status.connected && !stream.failing && !resting ? SyncState::recovering : SyncState::partial;
    }
    if (change) change(status);
  });
}

void Sync::close_source(Claim& claim, bool said_goodbye) {
  const auto source = std::move(claim.source);
  claim.followed = nullptr;
  if (!source) return;
  catalog_.close(*source);
  if (observer_ != nullptr) observer_->closed(*source, said_goodbye);
}

// A relay that was given no rank calls itself rank 0 until the engine's first batch. So one cache may appear under two
// ranks in turn, and the earlier one must not stay on as if it were a second cache behind that URL.
void Sync::close_mistaken_ranks(const Stream& newcomer, const SourceInfo& info) {
  const auto may_be_mistaken = [](const Stream& stream) { return stream.key.dp_rank == 0 && stream.sequence == 0; };
  SourceKey key = newcomer.key;
  key.dp_rank = 0;
  const auto first = claims_.lower_bound(key);
  key.dp_rank = UINT32_MAX;
  for (auto& [rank, claim] : std::ranges::subrange(first, claims_.upper_bound(key))) {
    const Stream* earlier = claim.followed;
    if (&claim == newcomer.claim || earlier == nullptr || !silent(*earlier)) continue;
    if (claim.source->info().url == info.url && (may_be_mistaken(*earlier) || may_be_mistaken(newcomer)))
      close_source(claim, earlier->said_goodbye);
  }
}

void Sync::on_goodbye(Stream& stream) {
  stream.said_goodbye = true;
  end_recovery(stream);
  report(*stream.claim);
  drop_if_gone(stream);
}

// Returns whether the stream was dropped. One that stays for its engine's sake still loses its stale blocks in time.
bool Sync::drop_if_gone(Stream& stream) {
  const bool expired = clock_ - stream.last_heard >= options_.forget_after;
  if (!expired && !stream.said_goodbye) return false;
  const Claim& claim = *stream.claim;
  if (claim.followed != &stream || claim.source->closed() || !options_.engine_lives(*claim.source)) {
    drop(stream);
    return true;
  }
  if (expired && !std::exchange(stream.blocks_forgotten, true)) {
    stream.verified = false;
    claim.source->clear();
    if (observer_ != nullptr) observer_->replaced(*claim.source);
  }
  return false;
}

void Sync::drop(Stream& stream) {
  const wire::Epoch epoch = stream.epoch;
  const Fate fate = stream.removed || stream.said_goodbye ? Fate::ended : Fate::fell_silent;
  if (fates_.insert_or_assign(epoch, fate).second) fates_by_age_.push_back(epoch);
  if (fates_by_age_.size() > max_remembered_fates) {
    fates_.erase(fates_by_age_.front());
    fates_by_age_.pop_front();
  }
  end_recovery(stream);
  Claim& claim = *stream.claim;
  std::erase(claim.streams, &stream);
  if (claim.followed == &stream) close_source(claim, stream.said_goodbye);
  report(claim);
  if (claim.streams.empty()) claims_.erase(stream.key);
  streams_.erase(epoch);
}

void Sync::tick(Time now, bool broker_answers) {
  const Duration step = std::min(now - last_tick_.value_or(now), longest_tick);
  last_tick_ = now;
  if (broker_answers) clock_ += step;
  const bool broker_changed = std::exchange(broker_answers_, broker_answers) != broker_answers;

  for (const wire::Epoch epoch : std::vector(recovering_.begin(), recovering_.end())) {
    Stream& stream = streams_.at(epoch);
    take_step(stream, stream.recovery->on_tick(now), now);
  }
  if (broker_changed || clock_ >= next_sweep_) {
    next_sweep_ = clock_ + sweep_interval;
    bool trimmed = false;
    for (auto entry = streams_.begin(); entry != streams_.end();) {
      Stream& stream = (entry++)->second;
      if (drop_if_gone(stream)) continue;
      consider(stream, now);
      if (stream.claim->followed != &stream) continue;
      report(*stream.claim);
      trimmed |= stream.claim->source->trimmed();
    }
    catalog_has_room_ = trimmed && catalog_.has_room();
  }
  start_recoveries(now);
}

void Sync::remove(const SourceKey& key) {
  const auto found = claims_.find(key);
  if (found == claims_.end()) return;
  for (Stream* stream : found->second.streams) {
    stream->removed = true;
    end_recovery(*stream);
  }
  close_source(found->second, false);
}

void Sync::readmit(const SourceKey& key) {
  const auto found = claims_.find(key);
  if (found == claims_.end()) return;
  for (Stream* stream : found->second.streams) stream->must_answer |= std::exchange(stream->removed, false);
}

SyncTotals Sync::totals() const {
  SyncTotals totals = totals_;
  totals.recovering = recovering_.size() + queue_.size();
  return totals;
}

}  // namespace kvatlas
