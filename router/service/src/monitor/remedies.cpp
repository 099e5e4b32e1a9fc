#include "remedies.hpp"

namespace kvatlas::remedy {
namespace {

bool has_relay(const SourceReport& source) { return source.cache->feed() == FeedKind::nats && !source.info.in_engine; }

}  // namespace

std::string_view for_no_feed(const Report& report) {
  return report.brokers.empty()
             ? "Register it with its ZMQ endpoint, or give the router --nats and run `kvatlas relay` beside the worker"
             : "Register it with its ZMQ endpoint, or run `kvatlas relay` beside it";
}

std::string_view for_silence(const SourceReport& source, Time now) {
  if (!source.answers(now)) {
    return has_relay(source)
               ? "Check the worker, its relay and the relay's link to the broker. It is forgotten after --forget-after"
               : "Check the worker and its link to the broker. It is forgotten after --forget-after";
  }
  if (source.status.said_goodbye)
    return "Its engine is up, so it is routed from history. Start the relay again, or drain and stop the engine";
  return has_relay(source)
             ? "Its engine is up, so it is routed from history. Check its relay and the relay's link to the broker"
             : "Its engine is up, so it is routed from history. Check its link to the broker";
}

std::string_view for_missing_events(const SourceReport& source) {
  if (source.cache->feed() == FeedKind::dynamo) {
    return "Check that the worker publishes KV events to --dynamo-subject, and that prefix caching is on";
  }
  if (has_relay(source)) {
    return "Check that the engine runs with KV events and prefix caching on, and that the relay's --endpoint and --url "
           "belong to the same engine";
  }
  return "Check that the engine runs with KV events on (--kv-events-config) and prefix caching on, and that the "
         "endpoint "
         "is its event port, not its HTTP or replay port";
}

std::string_view for_missing_history(const SourceReport& source) {
  if (has_relay(source)) {
    return "Reset the engine's prefix cache, or wait for it to turn over. To prevent this, start the relay with the "
           "engine, and give it --replay-endpoint if it has none";
  }
  if (source.cache->feed() == FeedKind::nats) return "The router fetches a snapshot of its cache, which repairs this";
  if (source.cache->feed() == FeedKind::dynamo) return "Reset the engine's prefix cache, or wait for it to turn over";
  return source.events.replay_endpoint.empty()
             ? "Reset the engine's prefix cache, or wait for it to turn over. To prevent this, give the worker a "
               "replay_endpoint, or run `kvatlas relay` beside it"
             : "The engine's replay buffer no longer holds those events. Reset its prefix cache, or wait for it to "
               "turn "
               "over. To prevent this, run `kvatlas relay` beside it";
}

std::string_view for_warm_cache(const SourceReport& source) {
  if (has_relay(source)) {
    return "Nothing is needed. To know the whole cache at once, start the relay with the engine, and give it "
           "--replay-endpoint if it has none";
  }
  return "Nothing is needed. To know the whole cache at once after a restart, run `kvatlas relay` beside the engine";
}

std::string_view for_failing_recovery(const SourceReport& source) {
  return source.cache->feed() == FeedKind::zmq
             ? "Check that its replay_endpoint is the engine's replay port"
             : "Check that the broker's permissions let snapshot requests and replies through";
}

}  // namespace kvatlas::remedy
