#include "health_checker.hpp"

#include <fmt/core.h>

#include "base/json.hpp"
#include "events/block_hashing.hpp"
#include "front/failures.hpp"
#include "net/header_lists.hpp"
#include "routing/openai/cache_size.hpp"
#include "routing/openai/reply_judge.hpp"

namespace kvatlas {
namespace {

constexpr Duration round_period = std::chrono::milliseconds(100);
constexpr std::size_t max_checks_at_once = 512;
constexpr std::size_t max_reply_bytes = std::size_t{8} << 20;

std::optional<Failure> judge_check(const http::Reply& reply, std::string_view path) {
  if (reply.mishap == http::Mishap::starved) return failure_of(reply.mishap, reply.failure);
  if (reply.mishap == http::Mishap::timed_out)
    return failure_of(reply.mishap, fmt::format("not answering: GET {} got {}", path, reply.failure));
  if (reply.status == 0) return failure_of(reply.mishap, fmt::format("GET {}: {}", path, reply.failure));
  if (reply.status < 300) return std::nullopt;
  const char* hint = reply.status == 401 || reply.status == 403 ? "; check --engine-api-key-file" : "";
  return Failure{FailureKind::server_error, fmt::format("GET {}: status {}{}", path, reply.status, hint), reply.status};
}

bool says_asleep(const http::Reply& reply) {
  const Json answer = Json::parse(reply.body, nullptr, false);
  return answer.is_object() && answer.value("is_sleeping", Json()) == true;
}

}  // namespace

HealthChecker::HealthChecker(http::EventLoop& loop, HealthOptions options, const EngineAccess& access, Planner& planner)
    : loop_(loop), options_(options), fleet_(planner.fleet()), rules_(planner.health()), api_key_(access.api_key) {
  http::ClientOptions client = access.client;
  client.max_reply_bytes = max_reply_bytes;
  // A check's own timeout comes first, so that a machine that has vanished shows as unresponsive.
  client.connect_timeout = 2 * options.timeout;
  client_.emplace(loop, client);
  loop_.call([this] { start_round(); });
  rules_.on_probe_due([this, stop = stop_.get_token()] {
    loop_.post([this, stop] {
      if (!stop.stop_requested()) start_probes();
    });
  });
}

HealthChecker::~HealthChecker() {
  rules_.on_probe_due(nullptr);
  loop_.call([this] {
    timer_.cancel();
    stop_.request_stop();
  });
  loop_.call(tasks_.join());
  loop_.call([this] { client_.reset(); });
}

void HealthChecker::start_round() {
  timer_.start(std::min(round_period, options_.interval), [this] { start_round(); });
  ++round_;
  const Time now = Clock::now();
  const auto view = fleet_.view();
  for (const FleetSource* source : view->sources) {
    if (!source->server) continue;
    Schedule& schedule = schedules_[source->server];
    schedule.last_round = round_;
    const bool in_doubt = schedule.failed || source->health != Health::passing;
    const bool is_new = source->health == Health::unchecked && !schedule.failed;
    const bool due = is_new || now - schedule.last_check >= (in_doubt ? options_.interval / 4 : options_.interval);
    if (!due || schedule.checking || running_ >= max_checks_at_once) continue;
    ++running_;
    schedule.checking = true;
    schedule.last_check = now;
    tasks_.spawn(check(*source, schedule));
    // This does not wait for the check, because the list tells which engine it is, and so how slow a check may be.
    if (!std::exchange(schedule.listing, true)) tasks_.spawn(list_models(*source, schedule));
  }
  std::erase_if(schedules_, [&](const auto& entry) {
    return entry.second.last_round != round_ && !entry.second.checking && !entry.second.listing;
  });
  start_probes();
}

void HealthChecker::start_probes() {
  for (Probe& due : rules_.due_probes(Clock::now())) tasks_.spawn(probe(std::move(due)));
}

http::Task<> HealthChecker::check(FleetSource source, Schedule& schedule) {
  const EngineDescription& engine = *source.engine;
  const Time started = Clock::now();
  const Duration timeout = std::max<Duration>(options_.timeout, std::chrono::seconds(engine.least_health_timeout_s));
  source.server->unanswered_since = std::min(source.server->unanswered_since.load(), started);
  const http::Reply health = co_await fetch(*source.server, engine.health_path, timeout);
  const std::optional<Failure> failure = judge_check(health, engine.health_path);
  const std::string endpoint = HostPort{health.address, source.server->address.address.port}.numeric_text();
  if (!endpoint.empty() && endpoint != source.endpoint)
    fleet_.update(*source.server, [&](ServerStatus& status) { status.endpoint = endpoint; });
  schedule.failed = failure.has_value();
  if (failure) schedule.lacks_sleep_route = schedule.asked_cache_size = false;
  // A check that the router could not even send says nothing of the server.
  if (!failure || failure->kind == FailureKind::router) source.server->unanswered_since = Time::max();

  bool asleep = false;
  // A vLLM that is asked this while it shuts down never answers, and then never exits.
  const bool is_stopping = source.readiness == Readiness::terminating;
  if (!failure && !engine.sleep_path.empty() && !schedule.lacks_sleep_route && !is_stopping) {
    const http::Reply reply = co_await fetch(*source.server, engine.sleep_path, options_.timeout);
    schedule.lacks_sleep_route = reply.status == 404;
    asleep = reply.status == 0 ? source.health == Health::asleep : says_asleep(reply);
  }
  if (!stop_.stop_requested()) rules_.on_check(source, failure ? &*failure : nullptr, asleep, started, Clock::now());
  schedule.checking = false;
  --running_;
}

http::Task<> HealthChecker::list_models(FleetSource source, Schedule& schedule) {
  const http::Reply reply = co_await fetch(*source.server, source.engine->models_path, options_.timeout);
  // The list of an earlier round has told which engine it is.
  if (source.models && reply.status == 200 && !schedule.asked_cache_size)
    co_await ask_cache_size(*source.server, *source.engine, schedule);
  schedule.listing = false;
  const std::uint64_t hash = hash_bytes(reply.body, hash_bytes(source.key().model));
  if (std::exchange(schedule.models_hash, hash) == hash) co_return;
  const std::vector<ModelCard> cards = read_model_cards(reply.body);
  if (cards.empty()) co_return;
  const auto models = std::make_shared<const ServedModels>(served_models(cards, source.key().model));
  if (source.models && *source.models == *models) co_return;
  fleet_.update(*source.server, [&](ServerStatus& status) { status.models = models; });
}

http::Task<> HealthChecker::ask_cache_size(const Server& server, const EngineDescription& engine, Schedule& schedule) {
  if (engine.cache_size_metric.empty()) co_return;
  const http::Reply reply = co_await fetch(server, "/metrics", options_.timeout);
  if (reply.status == 0) co_return;
  schedule.asked_cache_size = true;
  const std::uint64_t tokens = read_cache_size(reply.body, engine);
  if (tokens > 0) fleet_.update(server, [&](ServerStatus& status) { status.cache_tokens = tokens; });
}

http::Task<> HealthChecker::probe(Probe probe) {
  const std::optional<Failure> failure = co_await infer(*probe.server, probe);
  std::optional<Failure> control_failure;
  if (failure && probe.needs_control(*failure)) control_failure = co_await infer(*probe.control, probe);
  if (!stop_.stop_requested())
    rules_.on_probe(probe, failure ? &*failure : nullptr, control_failure.has_value(), Clock::now());
}

http::Task<std::optional<Failure>> HealthChecker::infer(const Server& server, const Probe& probe) {
  const bool infers = probe.health_path.empty();
  const std::string body = infers ? probe.kind.body(probe.source.model) : "";
  const http::Reply reply = co_await fetch(server, infers ? probe.kind.path : probe.health_path, Probe::timeout, body);
  if (reply.status == 0) co_return failure_of(reply.mishap, reply.failure);
  co_return judge_reply(reply.status, http::is_event_stream(reply.header("content-type")), reply.body);
}

http::Task<http::Reply> HealthChecker::fetch(const Server& server, std::string_view path, Duration timeout,
                                             std::string body) {
  http::ClientRequest request{body.empty() ? "GET" : "POST", path, {}, body};
  if (!api_key_.empty()) request.headers.push_back({"authorization", api_key_.bearer()});
  if (!body.empty()) request.headers.push_back({"user-agent", "kvatlas-probe"});
  co_return co_await client_->fetch(server.address, request, timeout, stop_.get_token());
}

}  // namespace kvatlas
