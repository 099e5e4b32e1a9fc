#include "engine_watcher.hpp"

#include "base/log.hpp"

namespace kvatlas::python {

EngineWatcher::EngineWatcher(Publisher& publisher, const SourceKey& key, const EngineSourceOptions& options)
    : publisher_(publisher),
      source_(EngineSource::open(key, options, std::bind_front(&EngineWatcher::update, this))),
      thread_([this](const std::stop_token& stop) {
        try {
          while (!stop.stop_requested()) source_->run();
        } catch (const std::exception& error) {
          log::warn("the engine's own events are no longer followed: {}", error.what());
          tiers_.cleared();
        }
      }) {}

void EngineWatcher::update(std::size_t index, const EngineStream& stream, const EventBatch& events,
                           const EngineLink& link) {
  if (index > 0) return;
  events.play(tiers_);
  const std::string problem = link.connected ? stream.problem() : link.error;
  const bool complete = stream.state() == StreamState::exact;
  SourceInfo info = publisher_.info();
  if (info.problem == problem && info.history_complete == complete) return;
  info.problem = problem;
  info.history_complete = complete;
  publisher_.set_info(info);
}

}  // namespace kvatlas::python
