// `kvatlas record`: writes the cache events of a fleet on NATS, or of engines on ZMQ, to an event log.
#pragma once

#include <kvatlas/transport/nats_options.hpp>

#include <vector>

#include "events/engine/engine_options.hpp"
#include "log/format/rotating_file.hpp"
#include "transport/zmq/engine_address.hpp"

namespace kvatlas::logs {

struct RecordOptions {
  RotatingFileOptions file;
  /// Zero to run until a signal comes.
  Duration duration{};
  /// With NATS, the only model to record. With an engine, the name of its model. It may be empty.
  std::string model;

  NatsOptions nats;

  /// Used instead of NATS if it has an endpoint.
  EngineAddress address;
  EngineOptions engine;
  std::string worker;
  /// Keeps the engine's messages as they came, and not the events that they stand for.
  bool raw = false;
};

/// Returns once it is told to stop. Throws std::runtime_error if the log cannot be written.
void record(const RecordOptions& options);

}  // namespace kvatlas::logs
