#include <fmt/core.h>

#include "api/json_shapes.hpp"
#include "api/routes.hpp"
#include "base/random.hpp"
#include "indexer/query/json_body.hpp"
#include "selection_cache.hpp"

namespace kvatlas::api {
namespace {

constexpr std::size_t max_id_bytes = 256;

/// What a selection request says beside its prompt.
struct Order {
  std::string id;
  bool reserve = false;
  bool explain = false;
};

std::string read_or_make_id(const JsonBody& body) {
  const std::string_view given = body.text("selection_id");
  if (given.size() > max_id_bytes)
    throw RequestError(400, fmt::format("selection_id is longer than {} bytes", max_id_bytes));
  if (!given.empty()) return std::string(given);
  return fmt::format("{:016x}{:016x}", random_word(), random_word());
}

/// The query refers to `body` and `hashes`.
Query read_query(const JsonBody& body, std::vector<LocalHash>& hashes) {
  hashes = body.hashes("block_hashes");
  return {.model = body.text("model_name"),
          .routing_group = body.text("routing_group", "default"),
          .lora_name = body.text("lora_name"),
          .cache_salt = body.text("cache_salt"),
          .tokens = body.tokens(),
          .hashes = hashes,
          .length = body.number("isl_tokens").value_or(0)};
}

/// As in /query: each figure is the largest among the worker's ranks.
Json overlap_json(const Choice& choice) {
  Json json;
  Candidate best;
  for (const Candidate& candidate : choice.candidates) {
    if (candidate.key->worker != choice.source->key().worker) continue;
    best.device_tokens = std::max(best.device_tokens, candidate.device_tokens);
    best.host_tokens = std::max(best.host_tokens, candidate.host_tokens);
    best.disk_tokens = std::max(best.disk_tokens, candidate.disk_tokens);
    json["dp"][std::to_string(candidate.key->dp_rank)] = candidate.device_tokens;
  }
  json["gpu"] = best.device_tokens;
  json["cpu"] = best.host_tokens;
  json["longest_matched"] = json["disk"] = best.disk_tokens;
  return json;
}

Json candidates_json(const Choice& choice) {
  Json candidates = Json::array();
  for (const CandidateCost& cost : choice.decision.costs) {
    const FleetSource& source = choice.pool->sources[cost.candidate];
    const Candidate& candidate = choice.candidates[cost.candidate];
    Json& json = candidates.emplace_back();
    json["worker_id"] = worker_id_json(source);
    json["dp_rank"] = source.key().dp_rank;
    json["chosen"] = &source == choice.source;
    json["cost"] = cost.cost;
    json["terms"] = Json::object();
    for (const CostTerm& term : cost.terms) json["terms"][std::string(term.name)] = term.value;
    json["cached_tokens"] = cost.cached_tokens;
    json["overlap"]["gpu"] = candidate.device_tokens;
    json["overlap"]["cpu"] = candidate.host_tokens;
    json["overlap"]["disk"] = candidate.disk_tokens;
    put_load(json, cost.load);
  }
  return candidates;
}

std::string choice_json(const Choice& choice, const Order& order, PolicyKind policy) {
  Json json;
  json["selection_id"] = order.id;
  put_source(json, *choice.source);
  put_decision(json, choice.decision);
  json["endpoint"] = choice.source->url;
  json["block_size"] = choice.source->cache->block_size();
  json["overlap"] = overlap_json(choice);
  if (order.explain) {
    json["policy"] = to_string(policy);
    json["candidates"] = candidates_json(choice);
  }
  if (order.reserve) {
    json["track_prefill_tokens"] = true;
    Json& hashes = json["sequence_hashes"] = Json::array();
    if (!choice.prompt.text_only) {
      for (const SequenceHash hash : sequence_hashes(choice.prompt.hashes))
        hashes.push_back(static_cast<std::int64_t>(hash));
    }
  }
  return to_text(json);
}

class Selections {
 public:
  explicit Selections(FrontEnd& front) : front_(front) {}

  http::Task<Answer> select(const Call& call, bool reserve) {
    const JsonBody body(call.request().body);
    const Order order{read_or_make_id(body), reserve, body.truth("explain")};
    std::vector<LocalHash> hashes;
    const Query query = read_query(body, hashes);
    if (body.has("request")) {
      return select_for_body(call, order,
                             {body.object("request"), std::string(query.model), std::string(query.routing_group),
                              std::string(query.lora_name), std::string(query.cache_salt)});
    }
    body.required_text("model_name");
    if (!body.has("token_ids") && !body.has("block_hashes")) {
      throw RequestError(400, "the prompt is missing: give token_ids, block_hashes, or an OpenAI body as request");
    }
    return ready({200, choose(call, query, order)});
  }

  /// Books a request on the worker that the body names, or else on the one that an earlier /select chose.
  Answer book(const Call& call) {
    const JsonBody body(call.request().body);
    body.required_text("selection_id");
    const Order order{read_or_make_id(body), true};
    std::vector<LocalHash> hashes;
    Query query = read_query(body, hashes);
    if (body.has("worker_id")) {
      const WorkerId worker = body.worker_id("worker_id");
      if (worker.text.empty()) throw RequestError(400, "worker_id is empty");
      query.model = body.required_text("model_name");
      query.worker = worker.text;
      query.dp_rank = body.number("dp_rank");
      return {201, choose(call, query, order)};
    }
    const auto earlier = cache_.take(order.id, call.start);
    if (!earlier) throw RequestError(404, "this replica has no recent selection with that selection_id");
    const SourceKey& key = earlier->source;
    query = {.model = key.model,
             .routing_group = key.routing_group,
             .prompt = &earlier->prompt,
             .worker = key.worker,
             .dp_rank = key.dp_rank};
    return {201, choose(call, query, order)};
  }

 private:
  /// Copied, because a JsonBody cannot be held across a wait.
  struct OpenAiPrompt {
    std::string body;
    std::string model;
    std::string routing_group;
    std::string lora_name;
    std::string cache_salt;
  };

  static http::Task<Answer> ready(Answer answer) { co_return answer; }

  http::Task<Answer> select_for_body(const Call& call, Order order, OpenAiPrompt prompt) {
    prompt.body.reserve(prompt.body.size() + json_padding);
    IncomingRequest incoming{.body = prompt.body,
                             .routing_group = prompt.routing_group,
                             .model = prompt.model,
                             .cache_salt = prompt.cache_salt,
                             .lora_name = prompt.lora_name};
    front_.read_tenant(call.request(), incoming);
    Plan plan(front_.planner, incoming);
    // The request's own Authorization header is meant for this service, so it stays here.
    co_await front_.tokenize(plan, call.exchange, "");
    if (call.exchange.hang_up().stop_requested()) throw RequestError(499, "the client has left");
    Answer answer{200, choose(call, plan.query(), order)};
    co_return answer;
  }

  std::string choose(const Call& call, Query query, const Order& order) {
    const std::string_view request_id = call.request().header("x-request-id");
    query.options = {order.explain, request_id.empty() ? order.id : request_id};
    const Time now = Clock::now();
    Planner& planner = front_.planner;
    Choice choice = order.reserve ? planner.reserve(order.id, query, now) : planner.select(query, now);
    if (!choice) throw RequestError(choice.status, choice.refusal);
    std::string reply = choice_json(choice, order, planner.selector().policy());
    if (!order.reserve) cache_.put(order.id, {choice.source->key(), std::move(choice.prompt)}, now);
    return reply;
  }

  FrontEnd& front_;
  SelectionCache cache_;
};

Answer answer_release(bool found) {
  if (!found) throw RequestError(404, "this replica holds no such reservation; it may have ended or expired");
  return {};
}

Usage read_usage(std::string_view text) {
  if (text.empty()) return {};
  const JsonBody body(text);
  return {body.number("prompt_tokens"), body.number("cached_tokens"), body.number("completion_tokens")};
}

Answer list_loads(const Call& call, const Planner& planner) {
  const auto wanted = source_filter(call.request());
  const auto view = planner.fleet().view();
  Json loads = Json::array();
  for (const FleetSource* source : view->sources) {
    if (!wanted(source->key())) continue;
    Json& json = loads.emplace_back();
    put_source(json, *source);
    put_load(json, planner.selector().load(source->id()));
  }
  return {200, to_text(loads)};
}

}  // namespace

void add_selection_routes(RouteTable& routes, FrontEnd& front) {
  const auto selections = std::make_shared<Selections>(front);
  Selector& selector = front.planner.selector();
  routes.add("POST", "/select", Access::query,
             [selections](const Call& call) { return selections->select(call, false); });
  routes.add("POST", "/select_and_reserve", Access::guarded,
             [selections](const Call& call) { return selections->select(call, true); });
  routes.add("POST", "/reservations", Access::guarded,
             [selections](const Call& call) { return selections->book(call); });
  routes.add("POST", "/reservations/{id}/prefill_complete", Access::guarded,
             [&selector](const Call& call) { return answer_release(selector.prefill_complete(call.id, call.start)); });
  routes.add("DELETE", "/reservations/{id}", Access::guarded, [&selector](const Call& call) {
    return answer_release(selector.free(call.id, call.start, read_usage(call.request().body)));
  });
  routes.add("GET", "/loads", Access::guarded, [&front](const Call& call) { return list_loads(call, front.planner); });
}

}  // namespace kvatlas::api
