
#include "admin_routes.hpp"
#include "api/json_shapes.hpp"
#include "dashboard/dashboard.hpp"
#include "monitor.hpp"
#include "recent_requests.hpp"
#include "report_json.hpp"
#include "service/monitor/metrics.hpp"

namespace kvatlas::embedded {
extern const std::string_view openapi_json;
}

namespace kvatlas::api {

void add_report_routes(RouteTable& routes, const Backend& backend) {
  routes.add("GET", "/", Access::open, [](const Call&) {
    return Answer{200, dashboard_page(), "text/html; charset=utf-8", {{"X-Frame-Options", "DENY"}}};
  });
  routes.add("GET", "/openapi.json", Access::open,
             [](const Call&) { return Answer{200, std::string(embedded::openapi_json)}; });
  routes.add("GET", "/health", Access::open, [](const Call&) { return Answer{}; });
  routes.add("GET", "/ready", Access::open, [&backend](const Call&) {
    const std::string_view why = backend.unready();
    return why.empty() ? Answer{200, R"({"status":"ok","ready":true})"}
                       : Answer{503, to_text({{"error", why}, {"ready", false}})};
  });

  routes.add("GET", "/workers", Access::guarded, backend.listings, [&backend](const Call& call) {
    return Answer{200, workers_json(backend.monitor.report(), source_filter(call.request()))};
  });
  routes.add("GET", "/status", Access::guarded, backend.listings,
             [&backend](const Call&) { return Answer{200, status_json(backend.monitor.report(), backend.selector)}; });
  routes.add("GET", "/requests", Access::guarded, backend.listings, [&backend](const Call& call) {
    const http::Request& request = call.request();
    return Answer{200, backend.requests.find(
                           {request.parameter("request_id").value_or(""), request.parameter("outcome") == "failed"})};
  });
  routes.add("GET", "/metrics", Access::query, backend.scrapes, [&backend](const Call&) {
    return Answer{200, backend.metrics.render(backend.monitor.report()), metrics_type};
  });
}

}  // namespace kvatlas::api
