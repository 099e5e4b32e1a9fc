// Encodes and decodes the messages between publishers and routers. docs/wire-format.md gives the bytes.
#pragma once

#include <kvatlas/events/source.hpp>

#include <string_view>

#include "events/event_batch.hpp"
#include "events/learning/prompt_report.hpp"

namespace kvatlas::wire {

inline constexpr std::uint8_t version = 1;

/// Identifies one run of one publisher. It is random, so epochs cannot be ordered.
enum class Epoch : std::uint64_t {};

enum class Kind : std::uint8_t {
  batch = 1,
  heartbeat = 2,
  goodbye = 3,
  snapshot_request = 4,
  snapshot_chunk = 5,
  prompt_sent = 6,
  prompt_ended = 7,
  fetch_order = 8,
  fetch_taken = 9,
  fetch_ended = 10,
};

/// The digest and the block count of a source after a batch. The router compares them with its index.
struct Proof {
  std::uint64_t digest = 0;
  std::uint64_t blocks = 0;

  friend bool operator==(const Proof&, const Proof&) = default;
};

/// Identifies one chunk of one snapshot.
struct ChunkId {
  /// The router chooses it, and uses the same value for every chunk of one attempt to fetch a snapshot.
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
  /// In a batch, its number, from 1. In other messages, the number of the latest batch that they reflect.
  std::uint64_t sequence = 0;
  /// Absent from all but the last message of a batch that had to be split.
  std::optional<Proof> proof;

  /// In heartbeats and chunks.
  SourceInfo info;
  /// Likewise. The publisher can learn a warm cache, so routers should report their prompts to it.
  bool wants_prompts = false;
  /// In chunks. A count of 0 says that the snapshot cannot be had now.
  ChunkId chunk;
  std::uint32_t chunk_count = 0;

  /// In batches and chunks: the output of pack_events(). After decode() it points into the message's bytes.
  std::string_view events;
};

struct NumberedOrder {
  std::uint64_t id = 0;
  FetchOrder order;
};

/// A worker replies to an order twice: when it has taken it, and with the result when the fetch has ended.
struct FetchReply {
  std::uint64_t id = 0;
  std::optional<FetchResult> result;
};

std::string encode(const Message& message);
std::string encode(const NumberedOrder& numbered);
std::string encode(const FetchReply& reply);
std::string encode(const SnapshotRequest& request);
std::string encode_report(const PromptReport& report);

/// These throw DecodeError. decode() returns false for a kind of message that this version does not know, and
/// the last three return nothing for any kind but their own.
bool decode(std::string_view bytes, Message& message);
SnapshotRequest decode_request(std::string_view bytes);
std::optional<PromptReport> decode_report(std::string_view bytes);
std::optional<NumberedOrder> decode_order(std::string_view bytes);
std::optional<FetchReply> decode_fetch_reply(std::string_view bytes);

/// Packs events into one or more pieces of at most `max_bytes`. An event that does not fit is split across pieces.
std::vector<std::string> pack_events(const EventBatch& events, std::size_t max_bytes);
/// Appends to `events`. Throws DecodeError.
void unpack_events(std::string_view bytes, EventBatch& events);

/// These build NATS subjects. Any text is allowed: each is escaped into exactly one token, without wildcards.
std::string subject_token(std::string_view text);
std::string events_subject(std::string_view name_space, const SourceKey& source);
/// The pattern for the events of one model, or of all if `model` is empty.
std::string events_pattern(std::string_view name_space, std::string_view model);
std::string snapshot_subject(std::string_view name_space, Epoch epoch);

}  // namespace kvatlas::wire
