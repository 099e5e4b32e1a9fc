// Drives the real planner, health rules and retries on a simulated clock, through workers that crash, hang, refuse, lie
// and recover, and clients that send bad requests and leave. This file stands in for the proxy and the health checker.

#include <fmt/core.h>

#include <list>
#include <random>

#include "base/json_text.hpp"
#include "routing/dispatch.hpp"
#include "tests/support/seeds.hpp"

namespace kvatlas::test {
namespace {

using namespace std::chrono_literals;

enum class Fault {
  none,
  crashed,
  frozen,
  hangs,
  overloaded,
  errs,
  rejects,
  lacks_model,
  errs_in_stream,
  breaks_off,
  fools_probes,
  count
};
enum class Client { valid, malformed, fails_everywhere, leaves };

constexpr Duration faults_end = 40s;
/// Longer than any back-off and any wait for a worker that hangs.
constexpr Duration settling_time = 100s;
constexpr Duration check_timeout = 5s;
constexpr std::string_view token_event = "data: {\"choices\":[]}\n\n";
constexpr std::string_view error_event = "data: {\"error\":{\"message\":\"broken\",\"code\":500}}\n\n";

struct Worker {
  Fault fault = Fault::none;
  bool ever_faulty = false;
  bool checking = false;
  Time next_check;
};

struct Request {
  Client client;
  std::string body;
  RequestRecord record;
  std::optional<Plan> plan;
  std::optional<Dispatch> dispatch;
  /// Rises with each attempt and at the end, so that what an earlier attempt scheduled is dropped.
  int turn = 0;
  std::size_t worker = 0;
  std::uint32_t deliveries = 0;
  Time last_heard;
  bool has_first_byte = false;
};

class Simulation {
 public:
  explicit Simulation(std::uint64_t seed)
      : random_(seed),
        workers_(2 + below(7)),
        selector_({.policy = static_cast<PolicyKind>(below(5)), .seed = seed}),
        planner_(fleet_, selector_, {.max_retries = static_cast<std::uint32_t>(below(4))}) {}

  std::string run() {
    for (std::size_t i = 0; i < workers_.size(); ++i) {
      const SourceKey key{.model = "m", .worker = std::to_string(i)};
      catalog_.open(key, FeedKind::none);
      fleet_.list(key, {.url = fmt::format("http://gateway/{}", i)});
      // The first worker is always good, and the others may all be faulty at once.
      for (std::size_t episodes = i == 0 ? 0 : below(3); episodes > 0; --episodes) schedule_fault(i);
    }
    for (Duration start{}; start < faults_end; start += up_to(below(8) == 0 ? 4s : 200ms))
      after(start, [this] { arrive(); });
    planner_.health().on_probe_due([this] { after(0s, [this] { start_probes(); }); });
    tick();
    while (!events_.empty() && violation_.empty()) {
      const auto event = events_.extract(events_.begin());
      now_ = event.key();
      event.mapped()();
    }
    return violation_;
  }

 private:
  std::size_t below(std::size_t limit) { return random_() % limit; }
  Duration up_to(Duration limit) { return Duration(below(limit.count())); }
  void after(Duration delay, std::function<void()> action) { events_.emplace(now_ + delay, std::move(action)); }
  void require(bool holds, std::string_view what) {
    if (!holds && violation_.empty()) violation_ = fmt::format("at {:.3f} s, {}", to_seconds(now_ - start_), what);
  }
  Worker& worker_of(const Server& server) { return workers_[std::stoul(server.address.path.substr(1))]; }

  void schedule_fault(std::size_t index) {
    const auto set = [this, index](Fault fault) {
      workers_[index].fault = fault;
      workers_[index].ever_faulty = true;
      for (Request& request : requests_) {
        if (fault == Fault::crashed && request.dispatch && request.worker == index)
          fail(request, {FailureKind::closed, "reset"});
      }
    };
    const Duration start = up_to(faults_end);
    after(start,
          [=, fault = static_cast<Fault>(1 + below(static_cast<std::size_t>(Fault::count) - 1))] { set(fault); });
    after(start + up_to(faults_end - start + 1ms), [=] { set(Fault::none); });
  }

  // The health checker.

  void tick() {
    const auto view = fleet_.view();
    std::size_t ejected = 0;
    bool all_in_service = true;
    for (const FleetSource* source : view->sources) {
      Worker& worker = worker_of(*source->server);
      if (!worker.checking && now_ >= worker.next_check) check(*source, worker);
      require(worker.ever_faulty || source->in_service(), "a worker that never failed is out of service");
      ejected += source->ejected_for.has_value();
      all_in_service = all_in_service && source->in_service();
    }
    require(2 * ejected <= workers_.size(), "more than half of the workers are ejected");
    start_probes();
    for (Request& request : requests_) {
      const std::string_view reason =
          request.dispatch ? request.dispatch->why_to_give_up(request.last_heard, now_) : "";
      if (!reason.empty()) fail(request, {FailureKind::timeout, std::string(reason)});
    }

    const bool busy =
        std::ranges::any_of(requests_, [](const Request& request) { return request.dispatch.has_value(); });
    if (now_ - start_ <= faults_end || busy || !all_in_service) {
      require(now_ - start_ < faults_end + 4 * settling_time, "a request never ended");
      require(now_ - start_ < faults_end + settling_time || busy, "a worker that has recovered never came back");
      return after(1s, [this] { tick(); });
    }
    require(selector_.own_loads().empty() && selector_.statistics().reservations == 0, "load is left over");
    for (const FleetSource* source : view->sources)
      require(source->server->requests == 0, "a server still counts requests");
  }

  void check(const FleetSource& source, Worker& worker) {
    worker.checking = true;
    const Fault fault = worker.fault;
    after(fault == Fault::frozen ? check_timeout : 1ms, [this, &worker, fault, source, started = now_] {
      const Failure failure{fault == Fault::frozen ? FailureKind::timeout : FailureKind::connect, "down"};
      const bool fails = fault == Fault::crashed || fault == Fault::frozen;
      planner_.health().on_check(source, fails ? &failure : nullptr, false, started, now_);
      worker.checking = false;
      worker.next_check = started + (fails ? 500ms : 2s);
    });
  }

  static int status_under(Fault fault) {
    if (fault == Fault::overloaded) return 429;
    if (fault == Fault::errs || fault == Fault::fools_probes) return 500;
    return fault == Fault::rejects ? 400 : fault == Fault::lacks_model ? 404 : 200;
  }

  static std::optional<Failure> probe_under(Fault fault) {
    if (fault == Fault::none || fault == Fault::fools_probes) return std::nullopt;
    if (fault == Fault::crashed) return Failure{FailureKind::connect, "refused"};
    if (fault == Fault::frozen || fault == Fault::hangs) return Failure{FailureKind::timeout, "no reply"};
    if (fault == Fault::breaks_off) return Failure{FailureKind::closed, "reset"};
    return judge_reply(status_under(fault), true, error_event);
  }

  void start_probes() {
    for (const Probe& probe : planner_.health().due_probes(now_)) {
      const std::optional<Failure> failure = probe_under(worker_of(*probe.server).fault);
      after(failure && failure->kind == FailureKind::timeout ? Probe::timeout : up_to(300ms), [this, probe, failure] {
        const bool control_failed =
            failure && probe.needs_control(*failure) && probe_under(worker_of(*probe.control).fault);
        planner_.health().on_probe(probe, failure ? &*failure : nullptr, control_failed, now_);
      });
    }
  }

  // The proxy.

  void arrive() {
    Request& request = requests_.emplace_back();
    request.client = below(4) == 0 ? static_cast<Client>(1 + below(3)) : Client::valid;
    // Bad requests repeat one prompt, so that their prefix keeps them on one worker.
    const bool bad = request.client == Client::malformed || request.client == Client::fails_everywhere;
    request.body = fmt::format(R"({{"model":"m","prompt":[{},1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,16,{}]}})",
                               bad ? 0 : below(12), bad ? 0 : requests_.size());
    request.body.reserve(request.body.size() + json_padding);
    request.plan.emplace(planner_,
                         IncomingRequest{.route = Route::completion, .path = "/v1/completions", .body = request.body});
    if (request.client == Client::leaves) after(up_to(2s), [&request] { end(request); });
    try {
      request.dispatch.emplace(planner_, *request.plan, request.record, DispatchOptions{.reply_timeout = 90s});
      request.dispatch->start(std::nullopt, now_);
      send(request);
    } catch (const RequestError& error) {
      require(bad && error.status() == 422, fmt::format("a request was refused at once: {}", error.what()));
      end(request);
    }
  }

  static void end(Request& request) {
    ++request.turn;
    request.dispatch.reset();
  }

  void later(Request& request, Duration delay, std::function<void()> action) {
    after(delay, [&request, turn = request.turn, action = std::move(action)] {
      if (request.turn == turn) action();
    });
  }

  void send(Request& request) {
    ++request.turn;
    request.last_heard = now_;
    request.worker = std::stoul(request.dispatch->target().key().worker);
    const Fault fault = workers_[request.worker].fault;
    if (fault == Fault::crashed) return later(request, 1ms, [&] { fail(request, {FailureKind::connect, "refused"}); });
    require(++request.deliveries <= 1 + planner_.options().max_retries, "a request was sent more often than allowed");
    if (fault == Fault::frozen || fault == Fault::hangs) return;

    int status = status_under(fault);
    if (status == 200 && request.client == Client::malformed) status = 400;
    if (status == 200 && request.client == Client::fails_everywhere) status = 500;
    request.dispatch->on_head(status, status == 200);
    if (status != 200) return later(request, up_to(5ms), [&] { deliver(request, "{}", true); });
    if (fault == Fault::errs_in_stream) return later(request, up_to(5ms), [&] { deliver(request, error_event, true); });
    const Duration prefill = up_to(1s);
    later(request, prefill, [&] { deliver(request, token_event, false); });
    later(request, prefill + 1ms + up_to(1s), [&, fault] {
      fault == Fault::breaks_off ? fail(request, {FailureKind::closed, "reset"}) : deliver(request, token_event, true);
    });
  }

  void deliver(Request& request, std::string_view piece, bool last) {
    request.last_heard = now_;
    const Dispatch::Step step = request.dispatch->on_piece(piece, last, now_);
    if (step == Dispatch::Step::move_on) return send(request);
    require(step == Dispatch::Step::relay, "a whole event was held back");
    if (!request.record.error.empty()) judge_failure(request);
    request.has_first_byte = true;
    if (last) end(request);
  }

  void fail(Request& request, const Failure& failure) {
    try {
      request.dispatch->on_failure(failure, now_);
      if (!request.has_first_byte) return send(request);
    } catch (const RequestError&) {
      judge_failure(request);
    }
    end(request);
  }

  /// The first worker is always good, so a valid request needs an excuse to fail before its first byte.
  void judge_failure(const Request& request) {
    if (request.client != Client::valid || request.has_first_byte) return;
    const auto& attempts = request.record.failed_attempts;
    const bool retries_used = request.deliveries > planner_.options().max_retries;
    const bool budget_used = !planner_.retry_budget().has_token(now_);
    // A 400 cannot be told from the request's own fault before the worker has given several, and a request that two
    // workers have rejected is believed to be bad.
    const auto rejections = std::ranges::count_if(
        attempts, [](const auto& attempt) { return attempt.failure.kind == FailureKind::rejected; });
    const bool believed_bad = attempts.back().failure.kind == FailureKind::rejected &&
                              (attempts.back().failure.status == 400 || rejections > 1);
    require(retries_used || budget_used || believed_bad,
            "a valid request failed beside a good worker: " + request.record.error);
  }

  std::mt19937_64 random_;
  const Time start_{1h};
  Time now_ = start_;
  std::string violation_;
  std::vector<Worker> workers_;
  Catalog catalog_;
  Fleet fleet_{catalog_};
  Selector selector_;
  Planner planner_;
  std::list<Request> requests_;
  std::multimap<Time, std::function<void()>> events_;
};

TEST_CASE("simulation: requests survive failing workers, and workers survive bad requests") {
  check_seeds([](std::uint64_t seed) { return Simulation(seed).run(); }, 500);
}

TEST_CASE("requests from before a worker's return do not eject it again") {
  // In the first run such a request times out late, and in the second a sibling serves one late.
  CHECK(Simulation(2105).run().empty());
  CHECK(Simulation(39080).run().empty());
}

}  // namespace
}  // namespace kvatlas::test
