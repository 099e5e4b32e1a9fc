#pragma once

#include <kvatlas/transport/nats_options.hpp>

#include <cstdint>
#include <vector>

#include "base/time.hpp"

namespace kvatlas::mock {

struct Options {
  std::string listen;
  /// What heartbeats give as the worker's URL; by default made from `listen`.
  std::string url;
  std::string worker;
  std::string model;
  std::string routing_group = "default";
  std::vector<std::string> adapters;
  std::string api_key;
  NatsOptions nats;

  /// Each rank has a cache of the sizes below.
  std::uint32_t dp_ranks = 1;
  std::uint32_t block_size = 16;
  std::uint64_t cache_tokens = std::uint64_t{1} << 20;
  std::uint64_t host_cache_tokens = 0;
  std::uint64_t disk_cache_tokens = 0;
  std::string disk_dir;
  bool no_disk_filter = false;
  std::string peer_listen;

  bool no_delay = false;
  Duration step_time = std::chrono::milliseconds(6);
  Duration decode_time = std::chrono::microseconds(350);
  double prefill_rate = 8000;
};

/// Serves until it is told to stop, and returns the exit status.
int run(const Options& options);

}  // namespace kvatlas::mock
