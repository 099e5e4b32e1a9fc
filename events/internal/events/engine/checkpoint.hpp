// The stored state of one engine stream. docs/relay.md describes the format.
#pragma once

#include <deque>
#include <functional>
#include <string>

#include "events/engine/engine_options.hpp"
#include "events/engine/normaliser_state.hpp"
#include "events/event_batch.hpp"

namespace kvatlas {

/// How far a stream has come.
struct StreamPosition {
  /// Enough to cover the batches that a sibling's checkpoint and our own socket have in common.
  static constexpr std::size_t max_fingerprints = 1024;

  std::uint64_t next_sequence = 0;
  /// Of the latest batches, the last one last. They tell a repeated batch from one of another run of the engine.
  std::deque<std::uint64_t> fingerprints;
  /// Whether every batch since the cache was last empty has been applied.
  bool complete = true;
  std::optional<std::uint32_t> rank;
};

struct Checkpoint {
  StreamPosition position;
  NormaliserState normaliser;
  EventBatch blocks;
};

std::string encode_checkpoint(const EngineOptions& options, const StreamPosition& position,
                              const NormaliserState& normaliser, const std::function<void(EventSink&)>& dump);

/// Whether the bytes start as a checkpoint does, or are too few to tell.
bool looks_like_checkpoint(std::string_view bytes);

/// Throws DecodeError if the bytes are damaged, of a later version, or were written under other options.
Checkpoint decode_checkpoint(std::string_view bytes, const EngineOptions& options);

}  // namespace kvatlas
