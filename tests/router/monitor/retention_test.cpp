// The times after which the figures of a worker that has left are dropped are too long for a test with real processes.

#include "router/service/src/monitor/departures.hpp"
#include "router/service/src/monitor/request_stats.hpp"
#include "tests/support/catch.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

TEST_CASE("a worker's errors stop being recent, and end half an hour after it has left") {
  Catalog catalog;
  const Fleet fleet(catalog);
  Departures departures(1min, 1min);
  RequestStats stats;
  const Time start = Time{} + 100h;
  const auto report_at = [&](Duration since_start) {
    Report report{.now = start + since_start, .view = fleet.view()};
    for (const FleetSource* source : report.view->sources) report.sources.push_back({*source});
    departures.fill(report);
    stats.fill(report);
    return report;
  };
  const SourceKey key{.model = "m", .worker = "w"};
  const auto source = catalog.open(key, FeedKind::none);
  stats.add({.status = 502, .source = key, .failed_attempts = {{key, {FailureKind::timeout}}}, .arrived = start});

  CHECK(report_at(4min).worker_errors.at(key).recent == 1);
  CHECK(report_at(4min).recent_requests.failed == 1);
  CHECK(report_at(7min).worker_errors.at(key).recent == 0);
  CHECK(report_at(7min).model_requests.at("m").total.failed == 1);

  catalog.close(*source);
  CHECK(report_at(60min).departures.size() == 1);
  CHECK(report_at(89min).worker_errors.size() == 1);
  const Report last = report_at(90min);
  CHECK(last.departures.empty());
  CHECK(last.worker_errors.empty());
  CHECK(last.model_requests.empty());
}

}  // namespace
}  // namespace kvatlas
