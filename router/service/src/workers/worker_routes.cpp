#include <fmt/format.h>

#include <charconv>

#include "admin_routes.hpp"
#include "base/json.hpp"
#include "indexer/query/json_body.hpp"
#include "replicas/drains.hpp"
#include "replicas/peers.hpp"
#include "service/workers/registry.hpp"

namespace kvatlas::api {
namespace {

std::optional<std::string> optional_text(const JsonBody& body, std::string_view name) {
  return body.has(name) ? std::optional<std::string>(body.text(name)) : std::nullopt;
}

/// The fields that /register and POST /workers share.
WorkerSpec read_spec(const JsonBody& body, std::string_view id_field) {
  WorkerId id = body.worker_id(id_field);
  WorkerSpec spec{.integer_id = id.integer};
  spec.key = {std::string(body.text("model_name", "default")), std::string(body.text("routing_group", "default")),
              std::move(id.text)};
  spec.engine.kind = parse_engine_kind(body.text("engine", "vllm"));
  spec.engine.block_size = body.number("block_size", 1, max_block_size).value_or(0);
  if (body.has("count_copies")) spec.engine.count_copies = body.truth("count_copies");
  spec.events.bind = body.truth("bind");
  spec.events.topic = body.text("topic");
  spec.events.replay_endpoint = body.text("replay_endpoint");
  spec.adapters = body.texts("adapters");
  spec.role = parse_role(body.text("role", "both"));
  spec.bootstrap_port = body.number("bootstrap_port", 1, UINT16_MAX).value_or(default_bootstrap_port);
  return spec;
}

WorkerSpec read_registration(const JsonBody& body) {
  body.require("model_name");
  WorkerSpec spec = read_spec(body, "instance_id");
  spec.key.dp_rank = body.number("dp_rank").value_or(0);
  spec.events.endpoint = body.text("endpoint");
  spec.url = body.text("url");
  return spec;
}

/// The form of Dynamo's selection service, which names all ranks at once.
std::vector<WorkerSpec> read_whole_worker(const JsonBody& body) {
  WorkerSpec common = read_spec(body, "worker_id");
  common.url = body.text("endpoint");
  const std::uint32_t first = body.number("data_parallel_start_rank", 0, UINT32_MAX - max_ranks_a_worker).value_or(0);
  std::vector<WorkerSpec> specs(body.number("data_parallel_size", 1, max_ranks_a_worker).value_or(1), common);
  auto endpoints = body.texts_by_key("kv_events_endpoints");
  endpoints.try_emplace(std::to_string(first), body.text("kv_events_endpoint"));
  for (std::uint32_t i = 0; i < specs.size(); ++i) {
    specs[i].key.dp_rank = first + i;
    specs[i].events.endpoint = endpoints[std::to_string(first + i)];
    // A replay socket belongs to one rank, and another's batches would give false hits.
    if (i > 0) specs[i].events.replay_endpoint.clear();
    validate(specs[i]);
  }
  return specs;
}

Answer replace_whole_worker(const Backend& backend, const std::vector<WorkerSpec>& specs) {
  for (const WorkerSpec& spec : specs) backend.registry.add(spec, Registry::Origin::api);
  const SourceKey& first = specs.front().key;
  WorkerFilter filter{first.worker, first.model, first.routing_group};
  for (const auto& source : backend.fleet.catalog().sources()) {
    const std::uint32_t rank = source->key().dp_rank;
    if (filter.matches(source->key()) && (rank < first.dp_rank || rank > specs.back().key.dp_rank)) {
      backend.registry.remove({first.worker, first.model, first.routing_group, rank});
    }
  }
  return {201};
}

WorkerFilter read_filter(const JsonBody& body) {
  return {body.worker_id("instance_id").text, optional_text(body, "model_name"), optional_text(body, "routing_group"),
          body.number("dp_rank")};
}

RequestError no_such_worker(const WorkerFilter& filter) {
  return {404, fmt::format(
                   "there is no worker \"{:.512}\"{}; GET /workers lists them", filter.worker,
                   filter.model || filter.routing_group || filter.dp_rank ? " with that model, group and rank" : "")};
}

Answer unregister(const Backend& backend, const WorkerFilter& filter) {
  if (!backend.registry.remove(filter)) throw no_such_worker(filter);
  return {};
}

/// The stamp with which a peer has passed an order on. An older release sends none.
std::optional<std::uint64_t> stamp_of(const http::Request& request) {
  const std::string text = request.parameter("stamp").value_or("");
  std::uint64_t stamp = 0;
  std::from_chars(text.data(), text.data() + text.size(), stamp);
  return stamp > 0 && stamp < max_drain_stamp / 2 ? std::optional(stamp) : std::nullopt;
}

Answer drain_answer(const Drains& drains, const Drains::Outcome& outcome) {
  return {200, to_text({{"status", "ok"},
                        {"active_requests", outcome.active_requests},
                        {"own_requests", outcome.own_requests},
                        {"moving_conversations", outcome.moving_conversations},
                        {"replica", drains.replica()},
                        {"uncounted_peers", outcome.uncounted_peers}})};
}

http::Task<Answer> drain(Drains& drains, LargeBodies& large_bodies, bool drained, const Call& call) {
  const http::Request& request = call.request();
  WorkerFilter filter;
  const auto read = [&] { filter = read_filter(JsonBody(request.body)); };
  co_await large_bodies.run(call.exchange, request.body, read);
  auto outcome = drains.order(filter, drained, stamp_of(request));
  if (!outcome) throw no_such_worker(filter);
  // A peer's order is answered without a thread, so two replicas that call each other cannot wait for each other.
  if (!request.parameter("local")) {
    co_await http::offload(call.exchange.loop(), drains.callers(),
                           [&] { drains.pass_on(request.path, request.body, *outcome); });
  }
  co_return drain_answer(drains, *outcome);
}

Answer send_checkpoint(const Call& call, const Backend& backend) {
  const auto parameter = [&](std::string_view name, const char* fallback) {
    return call.request().parameter(name).value_or(fallback);
  };
  SourceKey key{parameter("model_name", ""), parameter("routing_group", "default"), parameter("instance_id", "")};
  const std::string rank = parameter("dp_rank", "0");
  std::from_chars(rank.data(), rank.data() + rank.size(), key.dp_rank);
  if (rank != std::to_string(key.dp_rank)) throw RequestError(400, "dp_rank must be an integer from 0 to 4294967295");
  validate(key);
  std::string bytes = backend.zmq.checkpoint(key);
  if (bytes.empty()) throw RequestError(404, fmt::format("there is no checkpoint of {}", describe(key)));
  return {200, std::move(bytes), "application/octet-stream"};
}

void add_peer_routes(RouteTable& routes, const Backend& backend) {
  const auto url_in = [](const Call& call) { return std::string(JsonBody(call.request().body).required_text("url")); };
  routes.add("POST", "/register_peer", Access::guarded, [&backend, url_in](const Call& call) {
    backend.peers.add(url_in(call));
    return Answer{201};
  });
  routes.add("POST", "/deregister_peer", Access::guarded, [&backend, url_in](const Call& call) {
    if (!backend.peers.remove(url_in(call))) throw RequestError(404, "there is no such peer; GET /peers lists them");
    return Answer{};
  });
  routes.add("GET", "/peers", Access::guarded,
             [&backend](const Call&) { return Answer{200, to_text(backend.peers.urls())}; });
  routes.add("GET", "/checkpoint", Access::guarded, backend.listings,
             [&backend](const Call& call) { return send_checkpoint(call, backend); });
}

}  // namespace

void add_worker_routes(RouteTable& routes, const Backend& backend, Drains& drains) {
  routes.add("POST", "/register", Access::guarded, backend.changes, [&backend](const Call& call) {
    backend.registry.add(read_registration(JsonBody(call.request().body)), Registry::Origin::api);
    return Answer{201};
  });
  routes.add("POST", "/unregister", Access::guarded, backend.changes, [&backend](const Call& call) {
    const JsonBody body(call.request().body);
    body.require("model_name");
    return unregister(backend, read_filter(body));
  });
  routes.add("POST", "/workers", Access::guarded, backend.changes, [&backend](const Call& call) {
    return replace_whole_worker(backend, read_whole_worker(JsonBody(call.request().body)));
  });
  routes.add("DELETE", "/workers/{id}", Access::guarded, backend.changes,
             [&backend](const Call& call) { return unregister(backend, {call.id}); });
  routes.add("POST", "/drain", Access::guarded,
             [&](const Call& call) { return drain(drains, routes.large_bodies(), true, call); });
  routes.add("POST", "/undrain", Access::guarded,
             [&](const Call& call) { return drain(drains, routes.large_bodies(), false, call); });
  routes.add("GET", "/drains", Access::guarded, [&drains](const Call&) { return Answer{200, drains.report()}; });
  add_peer_routes(routes, backend);
}

}  // namespace kvatlas::api
