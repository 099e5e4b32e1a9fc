// Reads a stock engine's events and publishes them on NATS, which adds heartbeats, digests and snapshots to them.
// It is not thread-safe: one thread calls run() in a loop.
#pragma once

#include <atomic>
#include <filesystem>

#include "base/executor.hpp"
#include "relay/relayed_rank.hpp"

namespace kvatlas {

struct RelayOptions {
  PublisherOptions publisher;
  /// Its URL is taken from the publisher's.
  EngineSourceOptions source;
  /// Whether the rank that ZMQ batches name replaces the publisher's. A polled engine's ranks count up from that one.
  bool learn_rank = true;
  /// The checkpoint file, which holds the first rank. If it is empty, no checkpoint is kept.
  std::filesystem::path checkpoint;
};

class Relay {
 public:
  /// Throws std::invalid_argument for bad options, and std::runtime_error if the endpoint cannot be bound.
  explicit Relay(RelayOptions options);

  /// See EngineSource::run().
  void run();
  /// Writes a last checkpoint if anything has changed, and waits for that. A failure is logged.
  void finish();

 private:
  void restore();
  /// Returns the work that writes a checkpoint of this moment.
  std::function<void()> begin_save();
  RelayedRank& rank_at(std::size_t index);
  void update(std::size_t index, EngineStream& stream, const EventBatch& events, const EngineLink& link);
  std::string problem(const EngineStream& stream, const EngineLink& link) const;

  RelayOptions options_;
  std::map<std::size_t, RelayedRank> ranks_;
  std::unique_ptr<EngineSource> source_;

  const Time started_ = Clock::now();
  bool has_events_ = false;
  bool has_other_ranks_ = false;

  std::uint64_t batches_ = 0;
  std::atomic<std::uint64_t> saved_batches_{0};
  Time next_save_;
  /// Only the thread that writes uses it.
  std::string save_error_;
  /// A slow disk must not hold up the events.
  Executor saver_{"kvatlas-save", 1, 1};
};

}  // namespace kvatlas
