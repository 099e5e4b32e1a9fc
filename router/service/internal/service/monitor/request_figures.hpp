// The figures that are kept about proxied requests: latencies for each model, and errors for each worker.
#pragma once

#include <optional>

#include "base/time.hpp"
#include "routing/failure.hpp"

namespace kvatlas {

/// A histogram's buckets end at 1, 1.5, 2.5, 4 and 6 times each of five powers of ten, and at the sixth power.
inline constexpr std::size_t latency_bounds = 26;

/// One of the times that are measured for each request.
struct LatencyKind {
  /// Its name in /status. Its metric is proxy_NAME_seconds.
  std::string_view name;
  const char* help;
  /// The first bucket's upper bound.
  std::uint64_t least_us;

  /// The upper bound of a bucket, in seconds.
  double bound(std::size_t bucket) const;
};

enum class Latency : std::uint8_t { first_token, output_token, whole, routing, tokenizing, queue };
inline constexpr std::array<LatencyKind, 6> latency_kinds{{
    {"time_to_first_token", "From a streamed request's arrival to its first output", 1000},
    {"time_per_output_token", "A stream's mean time for each token after its first", 100},
    {"request_duration", "From a successful request's arrival to its end", 10000},
    {"routing", "Reading the body, hashing, looking up and choosing a worker", 10},
    {"tokenizing", "Waiting for the prompt's tokens", 100},
    {"queue_wait", "Waiting in the router's queue, for the requests that had to", 10000},
}};

struct LatencyHistogram {
  /// These are not cumulative. The last has no upper bound.
  std::array<std::uint64_t, latency_bounds + 1> buckets{};
  std::uint64_t count = 0;
  double sum_s = 0;

  /// In seconds, interpolated within a bucket as Prometheus does it. There is none without samples.
  std::optional<double> quantile(const LatencyKind& kind, double share) const;
};

struct RequestFigures {
  std::uint64_t finished = 0;
  std::uint64_t failed = 0;
  /// In the order of latency_kinds.
  std::array<LatencyHistogram, latency_kinds.size()> latencies;

  RequestFigures& operator+=(const RequestFigures& other);
};

struct ModelRequests {
  RequestFigures total;
  /// Those of about the last five minutes.
  RequestFigures recent;
};

struct WorkerErrors {
  /// By FailureKind: the attempts that failed there, and those of them that then went to another worker.
  std::array<std::uint64_t, failure_kind_names.size()> errors{};
  std::array<std::uint64_t, failure_kind_names.size()> retries{};
  /// The failed attempts of about the last five minutes.
  std::uint64_t recent = 0;
  Failure last;
  Time last_time;
};

}  // namespace kvatlas
