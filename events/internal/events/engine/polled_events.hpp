// Turns the replies of TensorRT-LLM's POST /kv_cache_events into the numbered batches that an EngineStream reads, so
// that gaps, restarts and warm caches are handled as they are for ZMQ. It does no I/O and is not thread-safe.
#pragma once

#include <kvatlas/events/types.hpp>

#include <array>
#include <functional>
#include <map>
#include <optional>
#include <string>

namespace kvatlas {

class PolledEvents {
 public:
  static constexpr std::uint32_t max_ranks = 256;

  /// Gets each event as a batch of its own, with its data-parallel rank and its id.
  using Take = std::function<void(std::uint32_t rank, std::uint64_t id, std::string_view batch)>;
  using Capacity = std::array<std::uint64_t, tier_count>;

  /// `time` goes into the batches, so that those of two runs differ. Throws DecodeError if the reply is not a list of
  /// numbered events; those before the fault have been taken.
  void read(const std::string& reply, double time, const Take& take);

  /// The blocks that each tier of a rank can hold. They are 0 unless the engine's first event was seen.
  Capacity capacity(std::uint32_t rank) const;

 private:
  struct Rank {
    std::optional<std::uint64_t> next_id;
    /// A model with several attention windows has a cache for each. Only that of the largest is followed.
    std::uint64_t window = 0;
    /// A removal does not say where its blocks were, so it goes to every tier down to this one.
    Tier lowest_tier = Tier::host;
    Capacity capacity{};
  };
  class Batch;

  std::map<std::uint32_t, Rank> ranks_;
};

}  // namespace kvatlas
