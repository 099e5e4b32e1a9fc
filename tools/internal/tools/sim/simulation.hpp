// Runs a trace in virtual time through the real block manager, index and selector.
#pragma once

#include "routing/queue_figures.hpp"
#include "tools/workload/trace.hpp"

namespace kvatlas::sim {

/// With --sessions, the first ones start evenly over this time.
inline constexpr Duration ramp_up = std::chrono::seconds(300);
inline constexpr std::uint32_t max_sessions = 1'000'000;
/// The limit on the blocks of all caches together, which is about 10 GB of bookkeeping.
inline constexpr std::uint64_t max_cache_blocks = std::uint64_t{1} << 26;
/// What the simulator keeps to where the choice is its own.
inline constexpr std::uint64_t moderate_cache_blocks = max_cache_blocks / 8;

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
  /// Tokens a second between two workers. At 0 they do not fetch from each other.
  double fetch_rate = 0;
  /// The first worker is drained after this long.
  std::optional<Duration> drain_at;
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

  /// The host tier holds copies of the device's blocks, so a worker's caches hold as much as the larger of them.
  std::uint64_t largest_tier_tokens() const { return std::max(cache_tokens, host_cache_tokens); }
};

Duration from_ms(double milliseconds);

/// Throws std::invalid_argument, naming the flag.
void validate(const Settings& settings);

/// The blocks that a run has to keep track of, in all caches together.
std::uint64_t cache_blocks(const Trace& trace, const Settings& settings);
/// The smallest size that the trace can tell apart, unless that would be slow and a larger one loses little.
std::uint32_t suitable_block_size(const Trace& trace, const Settings& settings);

struct Arrival {
  /// Its position in the trace.
  std::size_t index = 0;
  /// How often its session has been run before. A run that needs more sessions than the trace has uses them again.
  std::uint64_t lap = 0;
};

struct Served {
  Arrival request;
  double arrival_s = 0;
  /// The wait in the router's queue, which is part of the other two.
  double wait_s = 0;
  double ttft_s = 0;
  double latency_s = 0;
  std::uint32_t output_tokens = 0;
};

struct Outcome {
  std::string policy;
  Traffic total;
  std::vector<Traffic> workers;
  /// Those that finished, in the order of their arrival.
  std::vector<Served> requests;
  double duration_s = 0;
  /// The requests that were under way when the run stopped, and the sum of their times so far.
  std::size_t unfinished = 0;
  double unfinished_s = 0;
  std::uint64_t fetches = 0;
  std::uint64_t fetched_tokens = 0;
  /// Over the first turn of each conversation after the drain: the tokens that the drained worker held, and those of
  /// them that hit elsewhere.
  std::uint64_t drained_tokens = 0;
  std::uint64_t kept_tokens = 0;

  double kept_share() const { return static_cast<double>(kept_tokens) / static_cast<double>(drained_tokens); }
};

/// The router's own policies, and then the rules of other routers.
std::vector<std::string> simulated_policies();

/// Throws std::invalid_argument for an unknown policy, and for settings that are invalid or pass a limit.
Outcome simulate(const Trace& trace, const Settings& settings, const std::string& policy);

/// The hit rate of one LRU cache as large as all the workers', which serves each request of a run as it arrives.
double pooled_hit_rate(const Trace& trace, const Settings& settings, const Outcome& outcome);

}  // namespace kvatlas::sim
