#include "indexer/recovery.hpp"

#include <fmt/core.h>

#include "base/decode_error.hpp"

namespace kvatlas {
namespace {

constexpr Duration ask_again_after = std::chrono::milliseconds(500);
constexpr int max_unanswered = 4;

}  // namespace

Recovery::Step Recovery::fail(std::string reason) {
  failure_ = std::move(reason);
  return Step::failed;
}

std::string Recovery::ask(Time now) {
  asked_at_ = now;
  ++unanswered_;
  return wire::encode(request_);
}

bool Recovery::expects(const wire::Message& chunk) const {
  const wire::ChunkId& wanted = request_.chunk;
  return chunk.chunk.attempt == wanted.attempt && chunk.chunk.index == wanted.index &&
         (wanted.snapshot == 0 || chunk.chunk.snapshot == wanted.snapshot);
}

Recovery::Step Recovery::on_chunk(const wire::Message& chunk) {
  if (chunk.chunk_count == 0) return fail("the publisher is busy with other snapshots");
  try {
    wire::unpack_events(chunk.events, snapshot_);
  } catch (const DecodeError& error) {
    return fail(fmt::format("a chunk of the snapshot is undecodable: {}", error.what()));
  }
  if (snapshot_.size_bytes() > options_.max_snapshot_bytes) {
    return fail(fmt::format("the snapshot is larger than the limit of {} bytes", options_.max_snapshot_bytes));
  }
  unanswered_ = 0;
  request_.chunk.snapshot = chunk.chunk.snapshot;
  return ++request_.chunk.index < chunk.chunk_count ? Step::ask : Step::complete;
}

Recovery::Step Recovery::on_batch(const wire::Message& batch) {
  if (batch.sequence <= request_.least_sequence) return Step::wait;
  held_bytes_ += batch.events.size() + sizeof(HeldBatch);
  if (held_bytes_ > options_.max_held_bytes) {
    return fail(
        fmt::format("more than {} bytes of events came while the snapshot was under way", options_.max_held_bytes));
  }
  held_.try_emplace(batch.sequence, HeldBatch{batch.proof, std::string(batch.events)});
  return Step::wait;
}

Recovery::Step Recovery::on_tick(Time now) {
  if (now - asked_at_ < ask_again_after) return Step::wait;
  if (unanswered_ < max_unanswered) return Step::ask;
  return fail("the publisher does not answer snapshot requests; check the NATS permissions of both sides");
}

}  // namespace kvatlas
