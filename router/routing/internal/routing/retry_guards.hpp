// Two limits on retries beyond --max-retries, which keep them from doing more harm than good.
// Both are thread-safe, and read no clock.
#pragma once

#include <mutex>
#include <unordered_map>

#include "routing/health_rules.hpp"

namespace kvatlas {

/// A token bucket for the whole fleet, so that retries cannot multiply the load when all workers are in trouble.
class RetryBudget {
 public:
  static constexpr double per_request = 0.2;
  static constexpr double per_second = 10;
  /// Enough for all the requests of a large worker that dies.
  static constexpr double capacity = 1000;

  void on_request();
  bool has_token(Time now);
  void spend();

 private:
  std::mutex mutex_;
  double tokens_ = 100;
  std::optional<Time> refilled_;
};

/// Remembers the requests under which servers have crashed. Clients send a failed request again by themselves, so
/// without this one such request would bring down the fleet a few workers at a time.
class CrashGuard {
 public:
  static constexpr std::size_t max_crashes = 3;
  static constexpr Duration memory = std::chrono::minutes(10);
  static constexpr std::size_t capacity = 4096;

  struct Incident {
    std::shared_ptr<Server> server;
    Time time;
  };

  explicit CrashGuard(HealthRules& health) : health_(health) {}

  /// The request with this fingerprint has ended in failure, after these servers failed it.
  void remember(std::uint64_t fingerprint, std::span<const Incident> incidents, Time now);
  void forget(std::uint64_t fingerprint);
  /// How many servers went down right after failing it.
  std::size_t crashes(std::uint64_t fingerprint, Time now);

 private:
  HealthRules& health_;
  /// Taken before that of the health rules.
  std::mutex mutex_;
  std::unordered_map<std::uint64_t, std::vector<Incident>> incidents_;
};

}  // namespace kvatlas
