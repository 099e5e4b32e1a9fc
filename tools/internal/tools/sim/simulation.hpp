// Runs a trace in virtual time through the real block manager, index and selector.
#pragma once

#include "routing/queue_figures.hpp"
#include "tools/workload/trace.hpp"

namespace kvatlas::sim {

struct Settings {
  std::uint32_t workers = 8;
  /// The sizes of each worker's device and host caches.
  std::uint64_t cache_tokens = 1 << 20;
  std::uint64_t host_cache_tokens = 0;
  std::uint32_t block_size = trace_block_tokens;

  /// A step takes step_ms, plus decode_ms for each decoding request, plus the time for its prefill and its loads.
  double step_ms = 6;
  double decode_ms = 0.35;
  std::uint32_t step_prefill_tokens = 2048;
  double prefill_rate = 8000;
  double host_load_rate = 80000;
  /// The workers' speeds, repeated as needed. At 0.5 every step takes twice as long.
  std::vector<double> worker_speeds = {1};
  double event_delay_ms = 5;

  /// Each request goes to one of the routers at random.
  std::uint32_t replicas = 1;
  bool no_queue = false;
  Duration queue_timeout = QueueOptions().timeout;

  /// At 2 the requests arrive twice as fast as in the trace.
  double speed = 1;
  /// If it is not 0, the timestamps are ignored and this many requests are kept in flight.
  std::uint32_t in_flight = 0;
  /// If it is not 0, the timestamps are ignored and this many sessions are kept running.
  std::uint32_t sessions = 0;
  /// The run stops after this long. Requests that have not finished by then are not counted.
  std::optional<Duration> duration;
  /// The replies are not streamed, so the router does not see their first tokens.
  bool no_stream = false;
  std::uint64_t seed = 1;
};

Duration from_ms(double milliseconds);

/// Throws std::invalid_argument, naming the flag.
void validate(const Settings& settings);

struct Served {
  double arrival_s = 0;
  /// The wait in the router's queue, which is part of the other two.
  double wait_s = 0;
  double ttft_s = 0;
  double latency_s = 0;
  std::uint32_t output_tokens = 0;
};

struct Outcome {
  PolicyKind policy{};
  Traffic total;
  std::vector<Traffic> workers;
  /// Those that finished, in the order of their arrival.
  std::vector<Served> requests;
  double duration_s = 0;
};

Outcome simulate(const Trace& trace, const Settings& settings, PolicyKind policy);

/// The hit rate of one LRU cache of this size, which serves each request the moment that it arrives.
double pooled_hit_rate(const Trace& trace, std::uint32_t block_size, std::uint64_t cache_tokens);

}  // namespace kvatlas::sim
