// `kvatlas replay`: rebuilds the caches that event logs describe, and then summarises, queries or republishes them.
#pragma once

#include <kvatlas/transport/nats_options.hpp>

#include <functional>
#include <vector>

#include "events/engine/engine_options.hpp"

namespace kvatlas::logs {

/// docs/record-replay.md explains these, under their flags.
struct ReplayOptions {
  std::vector<std::string> files;
  std::string model;
  std::uint32_t block_size = 0;
  EngineKind engine = EngineKind::vllm;
  std::string until;
  double speed = 0;

  std::string query_file;
  std::string prefixes;
  /// Encrypts a prefix's digest with the router's trace key. It is empty if no key was given.
  std::function<std::uint64_t(std::uint64_t)> encrypt;
  bool json = false;

  NatsOptions nats;
  bool hold = false;
};

/// Returns the exit status, which is 1 if a line was damaged or a query was malformed.
int replay(const ReplayOptions& options);

}  // namespace kvatlas::logs
