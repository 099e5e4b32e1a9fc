// Follows an engine's own events from inside it, on a thread of its own, and adds them to its connector's publisher.
// This is for engines that do not show their events to a connector.
#pragma once

#include <kvatlas/transport/publisher.hpp>

#include <thread>

#include "relay/engine_source.hpp"
#include "shared_tiers.hpp"

namespace kvatlas::python {

class EngineWatcher {
 public:
  /// Throws as EngineSource::open() does.
  EngineWatcher(Publisher& publisher, const SourceKey& key, const EngineSourceOptions& options);

 private:
  void update(std::size_t index, const EngineStream& stream, const EventBatch& events, const EngineLink& link);

  Publisher& publisher_;
  SharedTiers tiers_{publisher_};
  std::unique_ptr<EngineSource> source_;
  std::jthread thread_;
};

}  // namespace kvatlas::python
