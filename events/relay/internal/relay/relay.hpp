// Reads a stock engine's ZMQ events and publishes them on NATS, which adds heartbeats, digests and snapshots to them.
// It is not thread-safe: one thread calls run() in a loop.
#pragma once

#include <kvatlas/transport/publisher.hpp>

#include <filesystem>

#include "transport/zmq/engine_reader.hpp"

namespace kvatlas {

struct RelayOptions {
  PublisherOptions publisher;
  EngineAddress address;
  EngineOptions engine;
  /// Whether the rank that the batches name replaces the publisher's.
  bool learn_rank = true;
  /// After this long without a connection, the engine's blocks are forgotten.
  Duration forget_after = std::chrono::seconds(60);
  /// The checkpoint file. If it is empty, no checkpoint is kept.
  std::filesystem::path checkpoint;
};

class Relay {
 public:
  /// Throws std::invalid_argument for bad options, and std::runtime_error if the endpoint cannot be bound.
  explicit Relay(RelayOptions options);

  /// Does the work that is due, after waiting up to 100 ms for some.
  void run();
  /// Writes the checkpoint if anything has changed. A failure is logged.
  void save();

 private:
  void restore();
  void start_publisher();
  void update(std::size_t index, EngineStream& stream, const EventBatch& events, const EngineLink& link);
  std::string problem(const EngineStream& stream, const EngineLink& link) const;
  void log_changes(const EngineStream& stream, const SourceInfo& info);

  RelayOptions options_;
  PromptInbox prompts_;  // before the publisher, whose thread fills it
  /// Empty while an engine without a URL is given up.
  std::optional<Publisher> publisher_;
  EngineReader reader_{options_.forget_after};
  EngineFollower* follower_ = nullptr;

  const Time started_ = Clock::now();
  bool has_events_ = false;
  bool has_other_ranks_ = false;
  std::optional<StreamState> logged_state_;
  std::uint64_t logged_restarts_ = 0;
  SkipCounts logged_skips_;

  std::uint64_t batches_ = 0;
  std::uint64_t saved_batches_ = 0;
  Time next_save_;
  std::string save_error_;
};

}  // namespace kvatlas
