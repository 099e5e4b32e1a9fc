// The Prometheus metrics. docs/operations.md lists them.
#pragma once

#include "service/monitor/report.hpp"

namespace prometheus {
class Counter;
class Histogram;
}  // namespace prometheus

namespace kvatlas {

inline constexpr std::string_view metrics_type = "text/plain; version=0.0.4; charset=utf-8";

/// Counts one route's replies. It is thread-safe, and valid for as long as its Metrics.
class RouteMeter {
 public:
  void count(int status, Duration took) const;

 private:
  friend class Metrics;
  /// 2xx, 4xx and 5xx.
  std::array<prometheus::Counter*, 3> replies_{};
  prometheus::Histogram* seconds_ = nullptr;
};

class Metrics {
 public:
  Metrics();
  ~Metrics();

  RouteMeter meter(const std::string& route);
  std::string render(const Report& report) const;

 private:
  struct Families;
  std::unique_ptr<Families> families_;
};

}  // namespace kvatlas
