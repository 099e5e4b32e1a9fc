// Sends the requests by which the router learns about its servers: health checks, lists of models, cache sizes, and the
// probes that the health rules ask for. What follows from the answers is decided in routing/health_rules.hpp.
#pragma once

#include "net/client.hpp"
#include "service/service.hpp"

namespace kvatlas {

/// It lives on one event loop. Create and destroy it from another thread.
class HealthChecker {
 public:
  HealthChecker(http::EventLoop& loop, HealthOptions options, const EngineAccess& access, Planner& planner);
  ~HealthChecker();

 private:
  struct Schedule {
    std::uint64_t last_round = 0;
    Time last_check;
    bool checking = false;
    bool listing = false;
    /// Its last check failed, so the next comes sooner.
    bool failed = false;
    /// vLLM has its sleep route only in development mode, which cannot change without a restart.
    bool lacks_sleep_route = false;
    /// A cache's size cannot change without a restart either.
    bool asked_cache_size = false;
    /// Lists of adapters are long and seldom change, so an equal one is not read again.
    std::uint64_t models_hash = 0;
  };

  void start_round();
  void start_probes();
  http::Task<> check(FleetSource source, Schedule& schedule);
  http::Task<> list_models(FleetSource source, Schedule& schedule);
  http::Task<> ask_cache_size(const Server& server, const EngineDescription& engine, Schedule& schedule);
  http::Task<> probe(Probe probe);
  http::Task<std::optional<Failure>> infer(const Server& server, const Probe& probe);
  http::Task<http::Reply> fetch(const Server& server, std::string_view path, Duration timeout, std::string body = {});

  http::EventLoop& loop_;
  const HealthOptions options_;
  Fleet& fleet_;
  HealthRules& rules_;
  const Secret api_key_;
  std::optional<http::Client> client_;
  std::map<std::shared_ptr<Server>, Schedule> schedules_;
  std::uint64_t round_ = 0;
  std::size_t running_ = 0;
  std::stop_source stop_;
  http::TaskGroup tasks_{loop_};
  http::Timer timer_{loop_};
};

}  // namespace kvatlas
