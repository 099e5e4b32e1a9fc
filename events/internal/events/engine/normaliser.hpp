// Turns the msgpack batches of vLLM, SGLang and TensorRT-LLM into kvatlas's events, and hashes their tokens. Duplicate
// stores, blocks that arrive before their parent and names from other tiers are passed on as they are, for a Resolver
// to handle. It is not thread-safe.
#pragma once

#include <kvatlas/events/source.hpp>

#include <memory>

#include "events/engine/engine_options.hpp"
#include "events/engine/skips.hpp"
#include "events/event_batch.hpp"

namespace kvatlas {

struct NormaliserState;

class Normaliser {
 public:
  /// Throws std::invalid_argument for a block size beyond the limit.
  explicit Normaliser(const EngineOptions& options);
  ~Normaliser();

  /// Appends the events of one batch, `[timestamp, events, rank]`. An event that cannot be used is skipped and counted.
  /// Throws DecodeError if the payload is no such batch; the events before the fault have been appended.
  void read(std::string_view payload, EventBatch& out);

  /// Sets the block size, the tiers' group sizes, the need for resume points and the rates, as known so far. Give them
  /// to the sink before the events.
  void describe(SourceInfo& info) const;

  /// Forgets the blocks. Call it when the sink is cleared for a reason that is not in the events.
  void forget_blocks();
  /// Also learns the block size and the cache groups afresh.
  void forget_engine();

  const SkipCounts& skipped() const;
  /// How many AllBlocksCleared events it has read.
  std::uint64_t clears() const;
  /// What keeps the events from being used, with the remedy; empty if nothing does.
  std::string problem() const;

  /// All that it remembers from one batch to the next, for checkpoints.
  NormaliserState& state();
  const NormaliserState& state() const;

 private:
  class Impl;
  std::unique_ptr<Impl> impl_;
};

/// Returns the data-parallel rank that a batch names, or nothing if it names none or is malformed. `likely` is a hint:
/// the call is nearly free if the batch names that rank or no rank.
std::optional<std::uint32_t> batch_rank(std::string_view payload, std::optional<std::uint32_t> likely = std::nullopt);

}  // namespace kvatlas
