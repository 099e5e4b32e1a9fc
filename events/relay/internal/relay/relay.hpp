// Reads a stock engine's events and publishes them on NATS, which adds heartbeats, digests and snapshots to them.
// It is not thread-safe: one thread calls run() in a loop.
#pragma once

#include <filesystem>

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
  /// Writes the checkpoint if anything has changed. A failure is logged.
  void save();

 private:
  void restore();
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
  std::uint64_t saved_batches_ = 0;
  Time next_save_;
  std::string save_error_;
};

}  // namespace kvatlas
