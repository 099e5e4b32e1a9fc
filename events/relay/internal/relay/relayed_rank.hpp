// Publishes the stream of one of an engine's ranks on NATS, and logs how it fares. It is not thread-safe.
#pragma once

#include <kvatlas/transport/publisher.hpp>

#include "relay/engine_source.hpp"

namespace kvatlas {

class RelayedRank {
 public:
  /// With `learns_rank`, the rank that the batches name replaces that of the options.
  RelayedRank(PublisherOptions options, bool learns_rank);

  /// `problem` is announced as the source's. A size in `capacity` counts where the options give none.
  void update(EngineStream& stream, const EventBatch& events, const EngineLink& link, std::string problem,
              const PolledEvents::Capacity& capacity);
  void dump(EventSink& sink);

 private:
  void start_publisher();
  void log_changes(const EngineStream& stream, const SourceInfo& info);

  PublisherOptions options_;
  const bool learns_rank_;
  const PolledEvents::Capacity given_capacity_;
  PromptInbox prompts_;  // before the publisher, whose thread fills it
  /// Empty while an engine without a URL is given up.
  std::optional<Publisher> publisher_;

  std::optional<StreamState> logged_state_;
  std::uint64_t logged_restarts_ = 0;
  SkipCounts logged_skips_;
};

}  // namespace kvatlas
