// Encodes and decodes a checkpoint: the blocks of one engine rank, with the position in its event stream. docs/relay.md
// describes the format.
#pragma once

#include <deque>
#include <functional>
#include <string>

#include "events/engine/engine_options.hpp"
#include "events/engine/normaliser_state.hpp"
#include "events/event_batch.hpp"
#include "events/learning/inferred_blocks.hpp"

namespace kvatlas {

/// How far a stream has come.
struct StreamPosition {
  /// This is enough to cover the batches that are both in a peer's checkpoint and waiting in our own socket.
  static constexpr std::size_t max_fingerprints = 1024;

  std::uint64_t next_sequence = 0;
  /// Hashes of the latest batches, oldest first. If a sequence number comes again, they show whether the batch is a
  /// duplicate or the engine has restarted.
  std::deque<std::uint64_t> fingerprints;
  /// Whether every batch since the cache was last empty has been applied.
  bool complete = true;
  std::optional<std::uint32_t> rank;
};

struct Checkpoint {
  StreamPosition position;
  NormaliserState normaliser;
  /// The prefixes of these are not among the blocks.
  std::vector<Inference> inferences;
  EventBatch blocks;
};

/// Encodes all but the blocks. The returned function adds those that `dump` plays, and may run on any thread.
std::function<std::string()> begin_checkpoint(const EngineOptions& options, const StreamPosition& position,
                                              const NormaliserState& normaliser, const InferredBlocks& inferred,
                                              std::function<void(EventSink&)> dump);

/// Whether the bytes start as a checkpoint does, or are too few to tell.
bool looks_like_checkpoint(std::string_view bytes);

/// Throws DecodeError if the bytes are damaged, of a later version, or were written under other options.
Checkpoint decode_checkpoint(std::string_view bytes, const EngineOptions& options);

}  // namespace kvatlas
