#include "health_checker.hpp"

#include "base/log.hpp"
#include "routing/openai/model_cards.hpp"

namespace kvatlas {
namespace {

constexpr Duration round_period = std::chrono::milliseconds(100);
constexpr std::size_t max_checks_at_once = 512;
constexpr std::size_t max_reply_bytes = std::size_t{8} << 20;

std::string describe_failure(const http::Reply& reply, std::string_view path) {
  if (reply.timed_out) return fmt::format("not answering: GET {} got {}", path, reply.failure);
  if (reply.status == 0) return fmt::format("GET {}: {}", path, reply.failure);
  if (reply.status < 300) return {};
  const bool wants_key = reply.status == 401 || reply.status == 403;
  return fmt::format("GET {}: status {}{}", path, reply.status, wants_key ? "; check --engine-api-key-file" : "");
}

}  // namespace

HealthChecker::HealthChecker(http::EventLoop& loop, HealthOptions options, const EngineAccess& access, Fleet& fleet)
    : loop_(loop), options_(options), fleet_(fleet), api_key_(access.api_key) {
  http::ClientOptions client = access.client;
  client.max_reply_bytes = max_reply_bytes;
  // A check's own timeout comes first, so that a machine that has vanished shows as unresponsive.
  client.connect_timeout = 2 * options.timeout;
  client_.emplace(loop, client);
  loop_.call([this] { start_due_checks(); });
}

HealthChecker::~HealthChecker() {
  loop_.call([this] {
    timer_.cancel();
    stop_.request_stop();
  });
  loop_.call(checks_.join());
  loop_.call([this] { client_.reset(); });
}

void HealthChecker::start_due_checks() {
  timer_.start(std::min(round_period, options_.interval), [this] { start_due_checks(); });
  ++round_;
  const Time now = Clock::now();
  const auto view = fleet_.view();
  for (const FleetSource* source : view->sources) {
    if (!source->address) continue;
    Endpoint& endpoint = endpoints_[source->url];
    endpoint.last_round = round_;
    const Duration interval = source->health == Health::passing ? options_.interval : options_.interval / 4;
    const bool due = source->health == Health::unchecked || now - endpoint.last_check >= interval;
    if (!due || endpoint.checking || running_ >= max_checks_at_once) continue;
    ++running_;
    endpoint.checking = true;
    endpoint.last_check = now;
    checks_.spawn(check(*source, endpoint));
  }
  std::erase_if(endpoints_,
                [&](const auto& entry) { return entry.second.last_round != round_ && !entry.second.checking; });
}

http::Task<> HealthChecker::check(FleetSource source, Endpoint& endpoint) {
  const http::Reply health = co_await get(source, source.engine->health_path);
  if (stop_.stop_requested()) co_return;
  const std::string error = describe_failure(health, source.engine->health_path);
  if (!error.empty() && !endpoint.failing) log::warn("the worker at {} is unhealthy: {}", source.url, error);
  if (error.empty() && endpoint.failing) log::info("the worker at {} is healthy again", source.url);
  endpoint.failing = !error.empty();
  fleet_.set_health(source.url,
                    error.empty()      ? Health::passing
                    : health.timed_out ? Health::unresponsive
                                       : Health::failing,
                    error);

  if (error.empty()) {
    const http::Reply models = co_await get(source, source.engine->models_path);
    const auto cards = read_model_cards(models.body);
    if (!cards.empty()) fleet_.set_adapters(source.url, adapter_names(cards, source.key().model));
  }
  endpoint.checking = false;
  --running_;
}

http::Task<http::Reply> HealthChecker::get(const FleetSource& source, std::string_view path) {
  http::ClientRequest request{"GET", path};
  if (!api_key_.empty()) request.headers.push_back({"authorization", api_key_.bearer()});
  co_return co_await client_->fetch(*source.address, request, options_.timeout, stop_.get_token());
}

}  // namespace kvatlas
