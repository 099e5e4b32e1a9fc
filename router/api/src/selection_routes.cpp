#include <fmt/format.h>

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
  /// If it is set, the request may wait in the queue for this long.
  std::optional<Duration> max_wait;
  Role role = Role::both;
};

std::string read_or_make_id(const JsonBody& body) {
  const std::string_view given = body.text("selection_id");
  if (given.size() > max_id_bytes)
    throw RequestError(400, fmt::format("selection_id is longer than {} bytes", max_id_bytes));
  if (!given.empty()) return std::string(given);
  return fmt::format("{:016x}{:016x}", random_word(), random_word());
}

/// The most block hashes that stand for no more than --max-tokens in the query's pool.
std::size_t max_hashes(const Planner& planner, const Query& query) {
  constexpr std::uint32_t usual_block_size = 16;
  const auto pool = planner.fleet().catalog().pool(query.model, query.routing_group);
  const bool is_known = pool && !pool->block_sizes().empty();
  return planner.options().max_tokens / (is_known ? std::ranges::min(pool->block_sizes()) : usual_block_size);
}

/// A body of one of these routes, as it applies to the request's tenant.
struct SelectionRequest {
  SelectionRequest(const FrontEnd& front, const http::Request& request)
      : tenant(front.read_tenant(request)),
        body(request.body),
        query{.model = body.text("model_name"),
              .routing_group = tenant.group_or(body.text("routing_group", "default")),
              .lora_name = body.text("lora_name"),
              .cache_salt = tenant.salt_or(body.text("cache_salt")),
              .own_group_only = tenant.own_group_only,
              .tokens = body.tokens(),
              .length = body.number("isl_tokens").value_or(0)} {
    if (!body.has("block_hashes")) return;
    hashes = body.hashes("block_hashes", max_hashes(front.planner, query));
    // Hashes count only in the absence of tokens.
    if (query.tokens.empty() && !hashes.empty()) tenant.check_may_send_hashes();
    query.hashes = hashes;
  }

  Tenant tenant;
  JsonBody body;
  std::vector<LocalHash> hashes;
  /// It refers to the members above.
  Query query;
};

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

std::string choice_json(const Choice& choice, const Order& order, PolicyKind policy, Duration waited) {
  Json json;
  json["selection_id"] = order.id;
  put_source(json, *choice.source);
  put_decision(json, choice.decision);
  json["endpoint"] = choice.source->url;
  json["block_size"] = choice.source->cache->block_size();
  json["overlap"] = overlap_json(choice);
  if (order.max_wait) json["queue_ms"] = waited / std::chrono::milliseconds(1);
  if (order.explain) {
    json["policy"] = to_string(policy);
    json["candidates"] = candidates_json(choice);
  }
  if (!order.reserve) return to_text(json);

  // The hashes are written as text, because a JSON tree of them would take as much memory again.
  json["track_prefill_tokens"] = true;
  std::string text = to_text(json);
  text.pop_back();
  text += R"(,"sequence_hashes":[)";
  if (!choice.prompt.text_only) {
    constexpr std::size_t max_bytes_per_hash = 21;
    text.reserve(text.size() + choice.prompt.hashes.size() * max_bytes_per_hash + 2);
    for (const SequenceHash hash : sequence_hashes(choice.prompt.hashes)) {
      if (text.back() != '[') text += ',';
      text += fmt::format_int(static_cast<std::int64_t>(hash)).c_str();
    }
  }
  text += "]}";
  return text;
}

class Selections {
 public:
  explicit Selections(FrontEnd& front) : front_(front) {}

  http::Task<Answer> select(const Call& call, bool reserve) {
    std::optional<SelectionRequest> asked;
    std::optional<Plan> plan;
    Order order;
    Answer answer;
    const auto read = [&] {
      const JsonBody& body = asked.emplace(front_, call.request()).body;
      order = {read_or_make_id(body), reserve, body.truth("explain")};
      order.role = parse_role(body.text("role", "both"));
      if (const auto wait_ms = body.number("max_wait_ms")) order.max_wait = std::chrono::milliseconds(*wait_ms);
      if (body.has("request")) {
        plan.emplace(front_.planner, openai_request(*asked));
        return;
      }
      body.required_text("model_name");
      if (!body.has("token_ids") && !body.has("block_hashes")) {
        throw RequestError(400, "the prompt is missing: give token_ids, block_hashes, or an OpenAI body as request");
      }
      if (!order.max_wait) answer.body = choose(call, asked->query, order);
    };
    co_await front_.large_bodies.run(call.exchange, call.request().body, read);
    if (!plan && !order.max_wait) co_return answer;

    if (plan) {
      // The request's own Authorization header is meant for this service, so it stays here.
      const FrontEnd::ClientKey no_key = "";
      FrontEnd::Check check = co_await front_.tokenize(*plan, call.exchange, no_key);
      front_.start(check, call.exchange.loop());
      refuse_if_client_left(call);
    }
    const Query query = plan ? plan->query() : asked->query;
    if (order.max_wait) {
      answer.body = co_await wait_and_choose(call, query, order);
    } else {
      const auto choose_for_plan = [&] { answer.body = choose(call, query, order); };
      co_await front_.large_bodies.run(call.exchange, call.request().body, choose_for_plan);
    }
    co_return answer;
  }

  /// Books a request on the worker that the body names, or else on the one that an earlier /select chose.
  Answer book(const Call& call) {
    const SelectionRequest asked(front_, call.request());
    const JsonBody& body = asked.body;
    body.required_text("selection_id");
    const Order order{read_or_make_id(body), true};
    Query query = asked.query;
    if (body.has("worker_id")) {
      const WorkerId worker = body.worker_id("worker_id");
      if (worker.text.empty()) throw RequestError(400, "worker_id is empty");
      query.model = body.required_text("model_name");
      query.worker = worker.text;
      query.dp_rank = body.number("dp_rank");
      return {201, choose(call, query, order)};
    }
    const auto earlier = cache_.take(order.id, call.start);
    if (!earlier || asked.tenant.group_or(earlier->source.routing_group) != earlier->source.routing_group) {
      throw RequestError(404, "this replica has no recent selection with that selection_id");
    }
    const SourceKey& key = earlier->source;
    query = {.model = key.model,
             .routing_group = key.routing_group,
             .own_group_only = asked.tenant.own_group_only,
             .prompt = &earlier->prompt,
             .worker = key.worker,
             .dp_rank = key.dp_rank};
    return {201, choose(call, query, order)};
  }

 private:
  static IncomingRequest openai_request(const SelectionRequest& asked) {
    return {.body = asked.body.object("request"),
            .tenant = asked.tenant,
            .routing_group = asked.query.routing_group,
            .model = asked.query.model,
            .cache_salt = asked.query.cache_salt,
            .lora_name = asked.query.lora_name};
  }

  static void refuse_if_client_left(const Call& call) {
    if (call.exchange.hang_up().stop_requested()) throw RequestError(499, "the client has left");
  }

  Choice ask_planner(const Call& call, Query query, const Order& order, const std::optional<Patience>& patience) {
    const std::string_view request_id = call.request().header("x-request-id");
    query.options = {order.explain, request_id.empty() ? order.id : request_id, patience};
    query.options.only_prefills = order.role == Role::prefill;
    query.part = order.role == Role::prefill ? Part::prefill : order.role == Role::decode ? Part::reply : Part::whole;
    const Time now = Clock::now();
    return order.reserve ? front_.planner.reserve(order.id, query, now) : front_.planner.select(query, now);
  }

  std::string reply_for(Choice choice, const Order& order, Duration waited = {}) {
    if (!choice) throw RequestError(choice.status, choice.refusal);
    std::string reply = choice_json(choice, order, front_.planner.selector().policy(), waited);
    if (!order.reserve) cache_.put(order.id, {choice.source->key(), std::move(choice.prompt)}, Clock::now());
    return reply;
  }

  std::string choose(const Call& call, const Query& query, const Order& order) {
    return reply_for(ask_planner(call, query, order, std::nullopt), order);
  }

  http::Task<std::string> wait_and_choose(const Call& call, const Query& query, const Order& order) {
    Ticket ticket = front_.read_ticket(call.request());
    ticket.max_wait = order.max_wait;
    ticket.books_load = order.reserve;
    std::string reply;
    const WaitingRoom::Attempt attempt = [&](const Patience& patience, Time) {
      Choice choice = ask_planner(call, query, order, patience);
      std::optional<Held> held = choice.held();
      if (!held) reply = reply_for(std::move(choice), order, patience.waited);
      return held;
    };
    std::optional<Duration> waited;
    co_await front_.waiting_room.pass(call.exchange, ticket, attempt, waited);
    refuse_if_client_left(call);
    co_return reply;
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
