// Asks every worker that has a URL for its health and its models, again and again, and tells the fleet what it learns.
#pragma once

#include "net/client.hpp"
#include "service/service.hpp"

namespace kvatlas {

/// It lives on one event loop. Create and destroy it from another thread.
class HealthChecker {
 public:
  HealthChecker(http::EventLoop& loop, HealthOptions options, const EngineAccess& access, Fleet& fleet);
  ~HealthChecker();

 private:
  struct Endpoint {
    Time last_check;
    std::uint64_t last_round = 0;
    bool checking = false;
    bool failing = false;
  };

  void start_due_checks();
  http::Task<> check(FleetSource source, Endpoint& endpoint);
  http::Task<http::Reply> get(const FleetSource& source, std::string_view path);

  http::EventLoop& loop_;
  const HealthOptions options_;
  Fleet& fleet_;
  const Secret api_key_;
  std::optional<http::Client> client_;
  /// By FleetSource::url.
  std::map<std::string, Endpoint> endpoints_;
  std::uint64_t round_ = 0;
  std::size_t running_ = 0;
  std::stop_source stop_;
  http::TaskGroup checks_{loop_};
  http::Timer timer_{loop_};
};

}  // namespace kvatlas
