#include "events/announcer.hpp"

#include <algorithm>

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

// Larger messages would hold up other sources on a subscriber's connection.
constexpr std::size_t largest_message_bytes = 256 << 10;
constexpr std::size_t max_snapshots = 4;
constexpr std::size_t max_readers = 256;
// A reader asks again twice a second, so one that is quiet for this long has gone.
constexpr Duration reader_gone_after = 1s;
constexpr Duration snapshot_kept_for = 10s;

}  // namespace

Announcer::Announcer(SourceKey source, SourceInfo info, wire::Epoch epoch, bool count_copies, Send send)
    : source_(std::move(source)),
      info_(std::move(info)),
      epoch_(epoch),
      send_(std::move(send)),
      max_message_bytes_(largest_message_bytes),
      mirror_(changes_, count_copies) {}

void Announcer::set_max_message_bytes(std::size_t bytes) {
  bytes = std::min(bytes, largest_message_bytes);
  if (bytes < max_message_bytes_) snapshots_.clear();
  max_message_bytes_ = bytes;
}

wire::Message Announcer::message(wire::Kind kind) const {
  const auto& held = mirror_.held_blocks();
  wire::Message message{kind, source_, epoch_, sequence_, wire::Proof{mirror_.digest(), held[0] + held[1] + held[2]}};
  if (kind != wire::Kind::batch) {
    message.info = info_;
    message.wants_prompts = prompt_listener_ != nullptr;
    message.info.history_complete &= mirror_.orphans().dropped() == 0;
  }
  return message;
}

std::size_t Announcer::room_for_events(const wire::Message& head) const {
  return max_message_bytes_ - std::min(max_message_bytes_, wire::encode(head).size());
}

void Announcer::apply(const EventBatch& events) {
  events.play(mirror_);
  send_changes();
}

void Announcer::edit(const std::function<void(Resolver&)>& change) {
  change(mirror_);
  send_changes();
}

void Announcer::listen_for_prompts(PromptListener listener) {
  prompt_listener_ = std::move(listener);
  snapshots_.clear();  // they do not ask for prompts
  heartbeat();
}

void Announcer::send_changes() {
  if (changes_.empty()) return;
  wire::Message batch = message(wire::Kind::batch);
  const auto proof = std::exchange(batch.proof, std::nullopt);
  const auto pieces = wire::pack_events(changes_, room_for_events(batch));
  changes_.reset();
  for (const std::string& piece : pieces) {
    batch.sequence = ++sequence_;
    batch.events = piece;
    if (&piece == &pieces.back()) batch.proof = proof;
    send_(wire::encode(batch));
  }
}

void Announcer::set_info(const SourceInfo& info) {
  if (info_.block_size != 0 && info.block_size != 0 && info_.block_size != info.block_size) {
    EventBatch clear;
    clear.cleared();
    apply(clear);
  }
  set_load(info.running_requests, info.waiting_requests);
  set_rates(info.rates);
  if (std::exchange(info_, info) == info) return;
  snapshots_.clear();  // they carry the old info
  heartbeat();
}

void Announcer::set_load(std::uint32_t running_requests, std::uint32_t waiting_requests) {
  info_.running_requests = running_requests;
  info_.waiting_requests = waiting_requests;
}

Time Announcer::tick(Time now) {
  snapshots_.remove_if([&](const Snapshot& snapshot) { return now - snapshot.last_used > snapshot_kept_for; });
  if (!next_heartbeat_ || now >= *next_heartbeat_) {
    heartbeat();
    next_heartbeat_ = now + heartbeat_interval;
  }
  return *next_heartbeat_;
}

void Announcer::heartbeat() { send_(wire::encode(message(wire::Kind::heartbeat))); }

void Announcer::goodbye() { send_(wire::encode(message(wire::Kind::goodbye))); }

Announcer::Snapshot* Announcer::snapshot_for(const wire::SnapshotRequest& request, Time now) {
  if (request.chunk.snapshot != 0) {
    const auto found = std::ranges::find(snapshots_, request.chunk.snapshot, &Snapshot::id);
    return found == snapshots_.end() ? nullptr : &*found;
  }
  if (!snapshots_.empty() && snapshots_.back().head.sequence >= std::min(request.least_sequence, sequence_)) {
    return &snapshots_.back();
  }
  const bool crowded = snapshots_.size() >= max_snapshots;
  snapshots_.remove_if([&](const Snapshot& snapshot) {
    return snapshot.readers.empty() || (crowded && now - snapshot.last_used > reader_gone_after);
  });
  if (snapshots_.size() >= max_snapshots) return nullptr;

  Snapshot& snapshot = snapshots_.emplace_back(Snapshot{++snapshots_made_, message(wire::Kind::snapshot_chunk)});
  EventBatch events;
  mirror_.snapshot(events);
  snapshot.chunks = wire::pack_events(events, room_for_events(snapshot.head));
  return &snapshot;
}

std::optional<std::string> Announcer::answer(std::string_view request_bytes, Time now) {
  if (std::optional<PromptReport> report = wire::decode_report(request_bytes)) {
    if (prompt_listener_) prompt_listener_(std::move(*report));
    return std::nullopt;
  }
  const wire::SnapshotRequest request = wire::decode_request(request_bytes);
  if (request.epoch != epoch_) return std::nullopt;
  Snapshot* const snapshot = snapshot_for(request, now);
  const bool found = snapshot != nullptr && request.chunk.index < snapshot->chunks.size();
  wire::Message reply = found ? snapshot->head : message(wire::Kind::snapshot_chunk);
  reply.chunk = request.chunk;
  if (found) {
    reply.chunk.snapshot = snapshot->id;
    reply.chunk_count = static_cast<std::uint32_t>(snapshot->chunks.size());
    reply.events = snapshot->chunks[request.chunk.index];
    snapshot->last_used = now;
    std::erase(snapshot->readers, request.chunk.attempt);
    if (request.chunk.index + 1 == reply.chunk_count) {
      ++snapshots_served_;
    } else if (snapshot->readers.size() < max_readers) {
      snapshot->readers.push_back(request.chunk.attempt);
    }
  }
  return wire::encode(reply);
}

}  // namespace kvatlas
