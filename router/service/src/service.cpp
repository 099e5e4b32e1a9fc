#include "service/service.hpp"

#include <fmt/core.h>

#include <algorithm>

#include "admin_routes.hpp"
#include "api/json_shapes.hpp"
#include "api/routes.hpp"
#include "base/line_log.hpp"
#include "base/log.hpp"
#include "base/periodic_task.hpp"
#include "base/random.hpp"
#include "base/standard_error.hpp"
#include "feeds/nats_feed.hpp"
#include "monitor/departures.hpp"
#include "monitor/monitor.hpp"
#include "monitor/recent_requests.hpp"
#include "monitor/request_stats.hpp"
#include "picker/picker.hpp"
#include "proxy/proxy.hpp"
#include "replicas/drains.hpp"
#include "replicas/peers.hpp"
#include "replicas/replica_link.hpp"
#include "routing/request_record.hpp"
#include "routing/select/traffic_trace.hpp"
#include "service/monitor/metrics.hpp"
#include "workers/health_checker.hpp"

namespace kvatlas {
namespace {

constexpr Duration upkeep_every = std::chrono::milliseconds(500);
/// Each waiting request holds a connection, so --max-connections is usually reached first.
constexpr std::size_t max_waiting_requests = 1 << 16;
constexpr std::size_t max_waiting_scrapes = 256;

template <typename T, typename... Arguments>
std::unique_ptr<T> make_if(bool wanted, Arguments&&... arguments) {
  return wanted ? std::make_unique<T>(std::forward<Arguments>(arguments)...) : nullptr;
}

}  // namespace

/// The sources stand in the order in which they need each other.
class Service::Impl {
 public:
  explicit Impl(ServiceOptions options) : options_(std::move(options)) {
    for (const std::string& endpoint : options_.bound_endpoints) zmq_.listen(endpoint, options_.engine);
    api::add_index_routes(routes_, front_, listings_);
    api::add_selection_routes(routes_, front_);
    api::add_worker_routes(routes_, backend_, drains_);
    api::add_report_routes(routes_, backend_);
    routes_.add("POST", "/reopen_logs", api::Access::guarded, changes_, [this](const api::Call&) {
      reopen_logs();
      return api::Answer{};
    });
  }

  ~Impl() {
    upkeep_.reset();
    const std::lock_guard lock(mutex_);
    listening_ = false;
  }

  void listen() {
    const auto screen = [this](http::Exchange& exchange) {
      if (lacks_certificate(exchange.request()))
        return exchange.reply_error(403, "this service admits only clients with a TLS certificate");
      proxy_.serves(exchange.request().path) ? proxy_.screen(exchange) : routes_.screen(exchange);
    };
    const auto handle = [this](http::Exchange& exchange) {
      return proxy_.serves(exchange.request().path) ? proxy_.handle(exchange) : routes_.handle(exchange);
    };
    // The picker comes first, so that it listens by the time that /ready can be asked.
    if (const std::optional<HostPort>& address = options_.picker_listen) {
      picker_.emplace(loops_, front_, *buffers_,
                      PickerOptions{*address, options_.tls, options_.limits, options_.access.guard_queries,
                                    [this] { return unready().empty(); }});
      log::info("picking endpoints on {}", HostPort{address->host, picker_->port()}.text());
    }
    // Held until the pointer is set, since the first request may already want the server's figures.
    const std::lock_guard lock(mutex_);
    server_ = std::make_unique<http::Server>(
        loops_, http::ServerOptions{options_.listen, options_.limits, screen, options_.tls, buffers_}, handle);
    listening_ = true;
    const HostPort address{options_.listen.host, server_->port()};
    log::info("serving on {}://{}", options_.tls ? "https" : "http", address.text());
    upkeep_.emplace("kvatlas-upkeep", upkeep_every, [this] { keep_up(); });
  }

  void announce_stop() { stopping_ = true; }

  bool drain(Duration timeout) {
    front_.waiting_room.close();
    std::atomic<bool> cut = false;
    run_in_parallel("kvatlas-drain", picker_ ? 2 : 1, 2, [&](std::size_t job) {
      if (!(job == 0 ? server_->drain(timeout) : picker_->drain(timeout))) cut = true;
    });
    return !cut;
  }

  Registry& registry() { return registry_; }

  void reopen_logs() {
    const auto& trace = options_.selector.trace;
    LineLog::reopen_all({decision_log_.get(), request_log_.get(), trace ? &trace->file() : nullptr});
  }

  void set_awaits_pods(bool awaits) { awaits_pods_ = awaits; }

  void set_problem(Problem problem) {
    const std::lock_guard lock(mutex_);
    std::erase_if(problems_, [&](const Problem& other) { return other.code == problem.code; });
    if (!problem.cause.empty()) problems_.push_back(std::move(problem));
  }

 private:
  /// The probes of Kubernetes and of load balancers cannot show one.
  bool lacks_certificate(const http::Request& request) const {
    return options_.tls && options_.tls->checks_clients() && !request.has_certificate && request.path != "/health" &&
           request.path != "/ready";
  }

  SelectorOptions selector_options() const {
    SelectorOptions options = options_.selector;
    options.seed = identity_;
    return options;
  }

  PlannerOptions planner_options() {
    PlannerOptions options = options_.planner;
    options.unknown_models = &unknown_models_;
    options.tokenizer.is_traced = options_.selector.trace != nullptr;
    if (decision_log_) {
      options.on_choice = [this](const Query& query, const Choice& choice) {
        decision_log_->write(api::decision_log_line(query, choice));
      };
    }
    return options;
  }

  void take_record(RequestRecord&& record) {
    request_stats_.add(record);
    recent_requests_.add(std::move(record));
    if (options_.selector.max_worker_requests > 0) front_.waiting_room.notice_room();
  }

  /// The feeds see only events. Whether an engine is still there once they have ended is for its server to show.
  template <typename FeedOptions>
  FeedOptions with_health_checks(FeedOptions options) const {
    options.engine_lives = [this](const CatalogSource& cache) {
      const auto view = fleet_.view();
      const FleetSource* source = view->find(cache.key());
      return source != nullptr && source->outlives_feed(options_.sync.forget_after, Clock::now());
    };
    return options;
  }

  SyncOptions sync_options() {
    SyncOptions options = with_health_checks(options_.sync);
    constexpr std::size_t max_feed_threads = 8;
    options.threads = std::clamp<std::size_t>(options_.threads / 2, 1, max_feed_threads);
    options.on_fetch_reply = std::bind_front(&Selector::take_fetch_reply, &selector_);
    return options;
  }

  std::vector<Feed*> running_feeds() {
    std::vector<Feed*> feeds{&zmq_, nats_.get(), dynamo_.get()};
    std::erase(feeds, nullptr);
    return feeds;
  }

  bool first_sync_done() const {
    return !awaits_pods_ && !peers_.starting() &&
           std::ranges::all_of(feeds_, [](Feed* feed) { return feed->status().first_sync_done; });
  }

  bool broker_is_away() const {
    return std::ranges::any_of(feeds_, [](const Feed* feed) {
      const Feed::Status status = feed->status();
      return status.has_broker && !status.connected;
    });
  }

  std::string_view unready() {
    if (stopping_) return "the service is stopping";
    const Time now = Clock::now();
    // Such a replica would refuse every request, while its siblings may still serve from what they knew.
    if (const bool awaits_pods = awaits_pods_; fleet_.view()->sources.empty() && (awaits_pods || broker_is_away())) {
      sync_began_ = now;
      synced_ = false;
      return awaits_pods ? "the pods have not been listed yet" : "the broker does not answer, and no worker is known";
    }
    if (!synced_ && (now - sync_began_.load() >= options_.ready_timeout || first_sync_done())) synced_ = true;
    return synced_ ? "" : "the first sync with the workers is under way";
  }

  void keep_up() {
    registry_.tidy();
    // Also when nothing has changed: a request that chose a source just before it left may have booked on it since.
    std::vector<SourceId> sources;
    for (const auto& source : catalog_.sources()) sources.push_back(source->id());
    selector_.keep_only(sources);
    selector_.tick(Clock::now());
    monitor_.watch();
  }

  void report_brokers(Report& report) const {
    const std::string url = without_secrets(options_.nats.url);
    for (const Feed* feed : feeds_) {
      Feed::Status status = feed->status();
      if (!status.has_broker) continue;
      if (feed == nats_.get()) {
        const ReplicaLink::Status link = replicas_->status();
        report.other_replicas = link.other_replicas;
        status.totals.undecodable += link.undecodable;
        if (status.totals.last_error.empty()) status.totals.last_error = link.last_error;
      }
      report.brokers.push_back({to_string(feed->kind()), url, status.connected, status.last_error, status.totals});
    }
  }

  void report_addresses(Report& report) const {
    const std::vector<ZmqWorker> workers = zmq_.workers();
    for (SourceReport& source : report.sources) {
      if (source.cache->feed() != FeedKind::zmq) continue;
      const SourceKey& key = source.key();
      auto worker = std::ranges::lower_bound(workers, key, {}, &ZmqWorker::key);
      if (worker == workers.end() || worker->key != key) {
        // Its batches name another rank than it was registered with.
        worker =
            std::ranges::lower_bound(workers, SourceKey{key.model, key.routing_group, key.worker}, {}, &ZmqWorker::key);
      }
      if (worker != workers.end() && worker->key.worker == key.worker) source.events = worker->address;
    }
  }

  void report_logs(Report& report) const {
    constexpr Duration warn_for = std::chrono::minutes(10);
    const auto& trace = options_.selector.trace;
    report.dropped_log_lines = standard_error::dropped_lines();
    for (const LineLog* file : {decision_log_.get(), request_log_.get(), trace ? &trace->file() : nullptr}) {
      if (file == nullptr) continue;
      report.dropped_log_lines += file->dropped();
      const std::optional<LineLog::Loss> loss = file->last_loss();
      if (!loss || report.now - loss->time > warn_for) continue;
      report.problems.push_back({"lines_lost",
                                 fmt::format("lines could not be written to {}: {}", file->path(), loss->cause),
                                 "Requests are served as usual. Make room on that disk, or write to a faster one"});
    }
  }

  void complete(Report& report) {
    report.uptime = report.now - started_;
    report.ready = unready().empty();
    report.unknown_models = unknown_models_.recent();
    report.own_failure = planner_.health().own_failure(report.now);
    report.proxy = front_.counters.counts();
    report.queue = front_.waiting_room.figures(report.now);
    report.pools = pool_reports(selector_.pressures(report.now), report);
    report.tokenizer = planner_.tokenizer().stats(report.now);
    report.memo = planner_.memo().stats(report.now);
    report.has_tokenizer_url = !options_.planner.tokenizer.url.empty();
    departures_.fill(report);
    request_stats_.fill(report);
    report_brokers(report);
    report_addresses(report);
    const std::lock_guard lock(mutex_);
    report.problems = problems_;
    report_logs(report);
    if (listening_) report.server = server_->stats();
  }

  const ServiceOptions options_;
  const Time started_ = Clock::now();
  const std::uint64_t identity_ = random_word();
  std::atomic<Time> sync_began_{started_};
  std::atomic<bool> synced_{false};
  std::atomic<bool> awaits_pods_{false};
  std::atomic<bool> stopping_{false};
  std::mutex mutex_;
  std::vector<Problem> problems_;
  bool listening_ = false;

  Catalog catalog_{options_.catalog};
  Fleet fleet_{catalog_};
  Selector selector_{selector_options()};
  UnknownModels unknown_models_;
  std::unique_ptr<LineLog> decision_log_ = make_if<LineLog>(!options_.decision_log.empty(), options_.decision_log);
  Planner planner_{fleet_, selector_, planner_options()};
  std::unique_ptr<LineLog> request_log_ = make_if<LineLog>(!options_.request_log.empty(), options_.request_log);
  RecentRequests recent_requests_{request_log_.get(), options_.prefix_key};
  RequestStats request_stats_;
  Departures departures_{options_.sync.forget_after, options_.dynamo.forget_after};

  const SyncOptions sync_options_ = sync_options();
  const DynamoOptions dynamo_options_ = with_health_checks(options_.dynamo);
  ZmqFeed zmq_{catalog_, sync_options_};
  std::unique_ptr<Feed> nats_ =
      options_.nats.url.empty() ? nullptr : open_nats_feed(catalog_, options_.nats, sync_options_, &departures_);
  std::unique_ptr<Feed> dynamo_ =
      dynamo_options_.subject.empty() ? nullptr : open_dynamo_feed(catalog_, options_.nats, dynamo_options_);
  const std::vector<Feed*> feeds_ = running_feeds();
  std::unique_ptr<ReplicaLink> replicas_ =
      make_if<ReplicaLink>(nats_ != nullptr, fleet_, selector_, options_.nats, fmt::format("{:016x}", identity_));
  Peers peers_{zmq_, options_.peers, options_.access.token, options_.peer_client};
  Drains drains_{fleet_, selector_, peers_, fmt::format("{:016x}", identity_), nats_ != nullptr};
  Registry registry_{{catalog_, fleet_, zmq_, feeds_, peers_}, options_.sync.models};

  Metrics metrics_;
  Monitor monitor_{fleet_, selector_, [this](Report& report) { complete(report); }};
  http::LoopGroup loops_{options_.threads};
  FrontEnd front_{loops_,           planner_,
                  options_.engines, options_.tenant_headers,
                  options_.queue,   std::bind_front(&Impl::take_record, this)};
  Proxy proxy_{front_, options_.proxy};
  HealthChecker health_{loops_[0], options_.health, options_.engines, planner_};
  Executor changes_{"kvatlas-change", 1, max_waiting_requests};
  Executor listings_{"kvatlas-list", 1, max_waiting_requests};
  Executor scrapes_{"kvatlas-scrape", 1, max_waiting_scrapes};
  api::Backend backend_{fleet_,   selector_, registry_, peers_,
                        zmq_,     monitor_,  metrics_,  [this] { return unready(); },
                        changes_, listings_, scrapes_,  recent_requests_};
  api::RouteTable routes_{
      [this](const std::string& route) { return std::bind_front(&RouteMeter::count, metrics_.meter(route)); },
      options_.access, front_.large_bodies};
  const std::shared_ptr<http::BufferBudget> buffers_ =
      std::make_shared<http::BufferBudget>(options_.limits.max_buffered_bytes);
  std::unique_ptr<http::Server> server_;
  std::optional<Picker> picker_;
  std::optional<PeriodicTask> upkeep_;
};

Service::Service(ServiceOptions options) : impl_(std::make_unique<Impl>(std::move(options))) {}
Service::~Service() = default;

void Service::listen() { impl_->listen(); }
void Service::announce_stop() { impl_->announce_stop(); }
bool Service::drain(Duration timeout) { return impl_->drain(timeout); }
Registry& Service::registry() { return impl_->registry(); }
void Service::reopen_logs() { impl_->reopen_logs(); }
void Service::set_awaits_pods(bool awaits) { impl_->set_awaits_pods(awaits); }

void Service::set_problem(Problem problem) { impl_->set_problem(std::move(problem)); }

}  // namespace kvatlas
