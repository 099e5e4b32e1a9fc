#include <fmt/core.h>

#include "api/json_shapes.hpp"
#include "api/routes.hpp"
#include "dashboard/dashboard.hpp"
#include "monitor.hpp"
#include "report_json.hpp"
#include "service/monitor/metrics.hpp"

namespace kvatlas::embedded {
extern const std::string_view openapi_json;
}

namespace kvatlas::api {

void add_report_routes(RouteTable& routes, const Backend& backend) {
  routes.add("GET", "/", Access::open, [](const Call& call) {
    call.answer({200, std::string(dashboard_page()), "text/html; charset=utf-8"}, {{"X-Frame-Options", "DENY"}});
  });
  routes.add("GET", "/openapi.json", Access::open,
             [](const Call& call) { call.answer({200, std::string(embedded::openapi_json)}); });
  routes.add("GET", "/health", Access::open, [](const Call& call) { call.answer({}); });
  routes.add("GET", "/ready", Access::open, [&backend](const Call& call) {
    const std::string_view why = backend.unready();
    call.answer(why.empty() ? Answer{200, R"({"status":"ok","ready":true})"}
                            : Answer{503, fmt::format(R"({{"error":{},"ready":false}})", json_string(why))});
  });
  routes.add("GET", "/workers", Access::guarded, [&backend](const Call& call) {
    call.answer_from(backend.listings, [&backend, wanted = source_filter(call.request())] {
      return Answer{200, workers_json(backend.monitor.report(), wanted)};
    });
  });
  routes.add("GET", "/status", Access::guarded, [&backend](const Call& call) {
    call.answer_from(backend.listings,
                     [&backend] { return Answer{200, status_json(backend.monitor.report(), backend.selector)}; });
  });
  routes.add("GET", "/metrics", Access::query, [&backend](const Call& call) {
    call.answer_from(backend.listings, [&backend] {
      return Answer{200, backend.metrics.render(backend.monitor.report()), metrics_type};
    });
  });
}

}  // namespace kvatlas::api
