// A worker whose cache is full, and that evicts its oldest prompt for each new one. It keeps no record of its blocks,
// since their names follow from their numbers.
#pragma once

#include <kvatlas/events/source.hpp>

#include "events/event_batch.hpp"
#include "events/mix.hpp"
#include "tools/opstream/op_stream.hpp"

namespace kvatlas::bench {

class BusyWorker {
 public:
  static constexpr std::uint32_t block_size = 16;
  /// A request takes one step of prefill, and then ten in which two blocks are decoded.
  static constexpr std::uint32_t prefill_blocks = 320;
  static constexpr std::uint32_t decoded_blocks = 2;
  static constexpr std::uint32_t steps_of_a_request = 11;
  static constexpr std::uint32_t chain_blocks = prefill_blocks + (steps_of_a_request - 1) * decoded_blocks;
  static constexpr std::uint64_t cache_blocks = std::uint64_t{192} * chain_blocks;

  explicit BusyWorker(std::uint64_t number) : key{.model = "m", .worker = std::to_string(number)}, number_(number) {}

  /// Returns the blocks that fill the cache. Workers stop at different steps, so that they do not all prefill at once.
  EventBatch fill() {
    EventBatch events;
    while (stored_ < cache_blocks) add(step(), events);
    for (std::uint64_t more = number_ % steps_of_a_request; more > 0; --more) add(step(), events);
    return events;
  }

  /// `tokens` is left empty.
  EngineStep step() {
    const std::uint32_t count = stored_ % chain_blocks == 0 ? prefill_blocks : decoded_blocks;
    EngineStep step;
    if (count == decoded_blocks) step.parent = block(stored_ - 1).name;
    for (const std::uint64_t end = stored_ + count; stored_ < end; ++stored_) {
      digest += digest_of(stored_);
      step.stored.push_back(block(stored_));
      if (stored_ < cache_blocks) continue;
      // A chain is evicted from its end.
      const std::uint64_t evicted = stored_ - cache_blocks + chain_blocks - 1 - 2 * (stored_ % chain_blocks);
      digest -= digest_of(evicted);
      step.removed.push_back(block(evicted).name);
    }
    return step;
  }

  static void add(const EngineStep& step, EventBatch& events) {
    events.removed(Tier::device, step.removed);
    events.stored(Tier::device, step.parent, step.stored);
  }

  const SourceKey key;
  std::uint64_t digest = 0;

 private:
  StoredBlock block(std::uint64_t index) const {
    const std::uint64_t name = mix(mix(number_ << 40 | index));
    return {BlockName{name}, LocalHash{mix(name)}};
  }
  std::uint64_t digest_of(std::uint64_t index) const {
    return block_digest(block(index).name, block(index).local, index % chain_blocks, Tier::device);
  }

  std::uint64_t number_;
  std::uint64_t stored_ = 0;
};

}  // namespace kvatlas::bench
