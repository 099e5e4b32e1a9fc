#include <fmt/core.h>

#include <atomic>

#include "api/routes.hpp"
#include "base/request_error.hpp"
#include "events/dynamo/router_event.hpp"
#include "indexer/query/query.hpp"

namespace kvatlas::api {
namespace {

/// Each holds one source's events in memory.
constexpr int max_concurrent_dumps = 4;

/// Renders /dump one source at a time.
class Dump {
 public:
  explicit Dump(const FleetView& view) : view_(view) {
    if (running.fetch_add(1) < max_concurrent_dumps) return;
    --running;
    throw RequestError(503, fmt::format("{} dumps are under way; try again later", max_concurrent_dumps));
  }
  ~Dump() { --running; }

  std::string render(const FleetSource& source) {
    const SourceKey& key = source.key();
    std::string text;
    const FleetPool* pool = view_.pool(key.model, key.routing_group);
    if (pool != pool_) {
      const auto& sizes = pool->index->block_sizes();
      text = fmt::format(R"({}{}:{{"block_size":{},"events":[)", pool_ == nullptr ? "" : "]},",
                         json_string(key.model + ":" + key.routing_group), sizes.empty() ? 0 : sizes.front());
      pool_ = pool;
      pool_has_events_ = false;
    }
    std::string events = "[";
    RouterEventWriter writer(events, source.integer_id ? key.worker : json_string(key.worker), key.dp_rank);
    source.cache->dump(writer);
    if (events.size() > 1) text.append(std::exchange(pool_has_events_, true) ? "," : "").append(events, 1);
    return text;
  }

 private:
  static inline std::atomic<int> running{0};
  const FleetView& view_;
  const FleetPool* pool_ = nullptr;
  bool pool_has_events_ = false;
};

/// Each source is rendered off the loop, once the client has taken the one before.
http::Task<Answer> send_dump(http::Exchange& exchange, const Fleet& fleet, Executor& listings) {
  const auto view = fleet.view();
  Dump dump(*view);
  exchange.begin(200, http::json_type);
  exchange.write("{");
  for (const FleetSource* source : view->sources) {
    std::string text;
    co_await http::offload(exchange.loop(), listings, [&] { text = dump.render(*source); });
    exchange.write(text);
    const bool taken = co_await exchange.flush();
    if (!taken) break;
  }
  exchange.end(view->sources.empty() ? "}" : "]}}");
  co_return Answer();
}

}  // namespace

void add_index_routes(RouteTable& routes, FrontEnd& front, Executor& listings) {
  Planner& planner = front.planner;
  const auto add_query = [&](std::string_view path, auto* answer_body) {
    routes.add("POST", path, Access::query, [&front, &planner, answer_body](const Call& call) {
      const QueryOptions options{planner.options().max_tokens, planner.options().unknown_models,
                                 front.read_tenant(call.request())};
      Answer answer;
      answer.status = answer_body(planner.fleet().catalog(), call.request().body, answer.body, options);
      return answer;
    });
  };
  add_query("/query", answer_query);
  add_query("/query_by_hash", answer_query_by_hash);
  routes.add("GET", "/dump", Access::guarded,
             [&](const Call& call) { return send_dump(call.exchange, planner.fleet(), listings); });
}

}  // namespace kvatlas::api
