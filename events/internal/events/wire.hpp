// The messages between publishers and indexers. docs/wire-format.md gives the bytes.
#pragma once

#include <kvatlas/events/source.hpp>

#include <string_view>

#include "events/event_batch.hpp"

namespace kvatlas::wire {

inline constexpr std::uint8_t version = 1;

/// One run of one publisher. Random, so epochs have no order.
enum class Epoch : std::uint64_t {};

enum class Kind : std::uint8_t { batch = 1, heartbeat = 2, goodbye = 3, snapshot_request = 4, snapshot_chunk = 5 };

/// What a source held after a numbered batch.
struct Proof {
  std::uint64_t digest = 0;
  std::uint64_t blocks = 0;

  friend bool operator==(const Proof&, const Proof&) = default;
};

/// Names one piece of one frozen snapshot.
struct ChunkId {
  /// Chosen by the asker, and the same for all its requests of one attempt.
  std::uint64_t attempt = 0;
  /// Chosen by the publisher. A first request has 0.
  std::uint64_t snapshot = 0;
  std::uint32_t index = 0;
};

struct SnapshotRequest {
  Epoch epoch{};
  ChunkId chunk;
  /// The snapshot must include this batch.
  std::uint64_t least_sequence = 0;
};

/// Any message from a publisher.
struct Message {
  Kind kind = Kind::batch;
  SourceKey source;
  Epoch epoch{};
  /// A batch's own number, from 1. In other messages, that of the last batch that they take in.
  std::uint64_t sequence = 0;
  /// Absent from all but the last message of a batch that had to be split.
  std::optional<Proof> proof;

  /// In heartbeats and chunks.
  SourceInfo info;
  /// In chunks. A count of 0 says that the snapshot cannot be had now.
  ChunkId chunk;
  std::uint32_t chunk_count = 0;

  /// In batches and chunks: the output of pack_events(). After decode() it points into the message's bytes.
  std::string_view events;
};

std::string encode(const Message& message);
std::string encode(const SnapshotRequest& request);

/// Each throws DecodeError. A message of a kind that this version does not know gives false.
bool decode(std::string_view bytes, Message& message);
SnapshotRequest decode_request(std::string_view bytes);

/// Packs events into pieces of at most `max_bytes`, and at least one. A long event is cut, and goes on in the next.
std::vector<std::string> pack_events(const EventBatch& events, std::size_t max_bytes);
/// Appends to `events`. Throws DecodeError.
void unpack_events(std::string_view bytes, EventBatch& events);

/// Subjects. Any text may be given: each becomes exactly one token, without wildcards.
std::string subject_token(std::string_view text);
std::string events_subject(std::string_view name_space, const SourceKey& source);
/// The pattern for the events of one model, or of all if `model` is empty.
std::string events_pattern(std::string_view name_space, std::string_view model);
std::string snapshot_subject(std::string_view name_space, Epoch epoch);

}  // namespace kvatlas::wire
