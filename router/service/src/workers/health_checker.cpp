#include "service/workers/health_checker.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "proxy/model_list.hpp"

namespace kvatlas {
namespace {

using namespace std::chrono_literals;

constexpr Duration tick_period = 100ms;
constexpr std::size_t max_checks_at_once = 512;
constexpr std::size_t max_reply_bytes = std::size_t{8} << 20;
constexpr std::string_view unresponsive = "not answering";

http::ClientOptions client_options(const HealthOptions& options) {
  http::ClientOptions client = options.engines.client;
  client.max_reply_bytes = max_reply_bytes;
  // A check's own timeout comes first, so that a machine that has vanished shows as unresponsive.
  client.connect_timeout = 2 * options.timeout;
  return client;
}

std::string describe_failure(const http::Reply& reply) {
  if (reply.timed_out) return fmt::format("{}: GET /health got {}", unresponsive, reply.failure);
  if (reply.status == 0) return fmt::format("GET /health: {}", reply.failure);
  if (reply.status < 300) return {};
  const bool wants_key = reply.status == 401 || reply.status == 403;
  return fmt::format("GET /health: status {}{}", reply.status, wants_key ? "; check --engine-api-key-file" : "");
}

}  // namespace

class HealthChecker::Impl {
 public:
  Impl(http::EventLoop& loop, HealthOptions options, Fleet& fleet)
      : loop_(loop), options_(std::move(options)), fleet_(fleet), client_(loop, client_options(options_)) {
    if (!options_.engines.api_key.empty()) authorization_ = "Bearer " + options_.engines.api_key;
    tick();
  }

 private:
  struct Engine {
    Url address;
    std::string model;
    Time last_check;
    std::uint64_t last_tick = 0;
    bool failing = false;
    std::unique_ptr<http::Call> call;
  };

  void tick() {
    timer_.start(std::min(tick_period, options_.interval), [this] { tick(); });
    ++ticks_;
    auto running = static_cast<std::size_t>(
        std::ranges::count_if(engines_, [](const auto& entry) { return entry.second.call != nullptr; }));
    const auto view = fleet_.view();
    for (const Member* member : view->members) {
      if (!member->address) continue;
      auto& [url, engine] = *engines_.try_emplace(member->url).first;
      engine.last_tick = ticks_;
      const Duration interval = member->health == Health::passing ? options_.interval : options_.interval / 4;
      const bool due = member->health == Health::unchecked || loop_.now() - engine.last_check >= interval;
      if (!due || engine.call || running >= max_checks_at_once) continue;
      ++running;
      engine.address = *member->address;
      engine.model = member->key().model;
      engine.last_check = loop_.now();
      get(engine, "/health", std::bind_front(&Impl::on_health, this, std::cref(url), std::ref(engine)));
    }
    std::erase_if(engines_, [&](const auto& entry) { return entry.second.last_tick != ticks_; });
  }

  void get(Engine& engine, std::string_view target, std::function<void(http::Reply)> done) {
    http::ClientRequest request{"GET", target};
    if (!authorization_.empty()) request.headers.push_back({"authorization", authorization_});
    engine.call = client_.fetch(engine.address, request, options_.timeout, std::move(done));
  }

  void on_health(const std::string& url, Engine& engine, const http::Reply& reply) {
    engine.call.reset();
    const std::string error = describe_failure(reply);
    if (!error.empty() && !engine.failing) log::warn("the worker at {} is unhealthy: {}", url, error);
    if (error.empty() && engine.failing) log::info("the worker at {} is healthy again", url);
    engine.failing = !error.empty();
    fleet_.set_health(url, !engine.failing, error);
    if (engine.failing) return;
    get(engine, "/v1/models", [this, &url, &engine](const http::Reply& models) {
      engine.call.reset();
      const auto cards = proxy::read_model_cards(models.body);
      if (!cards.empty()) fleet_.set_adapters(url, proxy::adapter_names(cards, engine.model));
    });
  }

  http::EventLoop& loop_;
  HealthOptions options_;
  Fleet& fleet_;
  std::string authorization_;
  http::Client client_;
  /// By Member::url.
  std::map<std::string, Engine> engines_;
  std::uint64_t ticks_ = 0;
  http::Timer timer_{loop_};
};

HealthChecker::HealthChecker(http::LoopPool& loops, HealthOptions options, Fleet& fleet) : loops_(loops) {
  loops_.run_on(0, [&] { impl_ = std::make_unique<Impl>(loops_[0], std::move(options), fleet); });
}

HealthChecker::~HealthChecker() {
  loops_.run_on(0, [&] { impl_.reset(); });
}

}  // namespace kvatlas
