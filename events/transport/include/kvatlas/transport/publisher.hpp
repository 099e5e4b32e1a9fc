// Announces one cache's blocks on NATS.
//
// Every method is thread-safe. None of them waits for the network or fails because of it, except flush(). Events
// are copied to a queue; a background thread applies them to a mirror of the cache and sends them on. Whatever
// the broker loses, indexers fetch again from the mirror.
#pragma once

#include <kvatlas/events/event_sink.hpp>
#include <kvatlas/events/hashing.hpp>
#include <kvatlas/events/source.hpp>
#include <kvatlas/transport/nats_options.hpp>

#include <chrono>
#include <functional>
#include <memory>

namespace kvatlas {

struct PublisherOptions {
  NatsOptions nats;
  SourceKey source;
  SourceInfo info;
  /// Set this if the engine announces each physical copy of a block, as vLLM does: two stores then need two removals.
  bool count_copies = false;
  /// Without a goodbye, indexers keep the source's blocks until it has been silent for a while.
  bool say_goodbye = true;
  /// Messages that wait for the broker may take this much. Further ones are dropped, and indexers repair the gap.
  std::size_t max_queue_bytes = std::size_t{32} << 20;

  /// NatsOptions::from_environment(), with KVATLAS_MODEL, KVATLAS_WORKER (by default the host's name and the process
  /// id), KVATLAS_ROUTING_GROUP, KVATLAS_DP_RANK and KVATLAS_URL. `nats.url` is empty if publishing is off.
  static PublisherOptions from_environment();
};

struct PublisherStats {
  bool connected = false;
  std::uint64_t messages_sent = 0;
  std::uint64_t messages_dropped = 0;
  std::uint64_t snapshots_served = 0;
  /// Blocks in the mirror, counted once for each tier that holds them.
  std::uint64_t blocks = 0;
  /// Blocks that wait for an unknown parent.
  std::uint64_t orphan_blocks = 0;
};

class Publisher final : public EventSink {
 public:
  /// Returns at once, whether or not a broker is there. Throws std::invalid_argument for bad options.
  explicit Publisher(const PublisherOptions& options);
  /// Sends what is queued and a goodbye. A broker that does not answer holds this up for a few seconds at most.
  ~Publisher() override;
  Publisher(const Publisher&) = delete;
  Publisher& operator=(const Publisher&) = delete;

  void stored(Tier tier, std::optional<BlockName> parent, std::span<const StoredBlock> blocks) override;
  void stored_by_name(Tier tier, std::span<const BlockName> names) override;
  void removed(Tier tier, std::span<const BlockName> names) override;
  void cleared() override;
  void cleared_tier(Tier tier) override;

  /// Announces the whole blocks of `tokens`, which follow `parent`, and returns the names that it gave them: their
  /// sequence hashes. Throws std::invalid_argument while the block size is not known.
  std::vector<BlockName> stored_tokens(std::span<const Token> tokens, std::optional<BlockName> parent = std::nullopt,
                                       HashSeed seed = HashSeed::plain, Tier tier = Tier::device);

  SourceInfo info() const;
  /// Takes effect in order with the events. Throws std::invalid_argument for bad values.
  void set_info(const SourceInfo& info);
  /// Goes out with the next heartbeat.
  void set_load(std::uint32_t running_requests, std::uint32_t waiting_requests);
  /// Goes out with the next heartbeat. Throws std::invalid_argument for a rate that is negative or not finite.
  void set_rates(const Rates& rates);

  /// Waits until the broker has every earlier event. False if it had not within the time.
  bool flush(std::chrono::milliseconds timeout);
  /// The same, but calls `while_waiting` ten times a second. That may throw, to give up.
  bool flush(std::chrono::milliseconds timeout, const std::function<void()>& while_waiting);

  /// Plays events that bring an empty publisher with the same options to this one's state, after every earlier event.
  void dump(EventSink& sink);

  PublisherStats stats() const;

 private:
  friend struct PublisherAccess;
  class Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace kvatlas
