#include "front/front_end.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <charconv>

#include "base/random.hpp"
#include "base/request_error.hpp"
#include "front/tenant_salt.hpp"
#include "routing/openai/form.hpp"

namespace kvatlas {
namespace {

/// SGLang lets these headers stand in for the body's bootstrap_* fields.
constexpr std::string_view bootstrap_headers[] = {"x-override-bootstrap-host", "x-override-bootstrap-port",
                                                  "x-override-bootstrap-room"};

/// A round trip through NATS takes about a millisecond, so beyond this the order is probably lost.
constexpr Duration max_order_wait = std::chrono::milliseconds(25);

/// If a gateway adds its value beside a client's, nobody can tell which is which, so different values are refused.
std::optional<std::string_view> trusted_header(const http::Request& request, std::string_view name) {
  std::optional<std::string_view> found;
  if (name.empty()) return found;
  for (const http::Header& header : request.headers) {
    if (!equal_ignoring_case(header.name, name)) continue;
    if (found && found != header.value) {
      throw RequestError(400, fmt::format("the header {} has two values; the gateway must replace a client's", name));
    }
    found = header.value;
  }
  return found;
}

std::string_view find_bootstrap_header(const http::Request& request) {
  const auto* const found =
      std::ranges::find_if(bootstrap_headers, [&](std::string_view name) { return !request.header(name).empty(); });
  return found == std::end(bootstrap_headers) ? "" : *found;
}

template <typename Number>
std::optional<Number> whole_text_as(std::string_view text) {
  Number number{};
  const auto [rest, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() && rest == text.data() + text.size() ? std::optional(number) : std::nullopt;
}

/// The shortest timeout that the client or a gateway has stated. These are only hints, so bad ones are passed over.
std::optional<Duration> stated_timeout(const http::Request& request) {
  struct TimeoutHeader {
    std::string_view name;
    double unit_s;
  };
  // OpenAI's and Anthropic's libraries send the first two.
  constexpr TimeoutHeader headers[] = {
      {"x-stainless-read-timeout", 1}, {"x-stainless-timeout", 1}, {"x-envoy-expected-rq-timeout-ms", 0.001}};
  constexpr double longest_s = 1e6;
  double shortest_s = longest_s;
  for (const auto& [name, unit_s] : headers) {
    const double seconds = whole_text_as<double>(request.header(name)).value_or(0) * unit_s;
    if (seconds > 0) shortest_s = std::min(shortest_s, seconds);
  }
  if (shortest_s == longest_s) return std::nullopt;
  return std::chrono::round<Duration>(std::chrono::duration<double>(shortest_s));
}

TokenizeReply tokenize_reply(const http::Reply& reply) {
  return {reply.status, reply.body, reply.failure, reply.mishap == http::Mishap::timed_out};
}

}  // namespace

FrontEnd::FrontEnd(http::LoopGroup& loops, Planner& the_planner, const EngineAccess& engines, TenantHeaders headers,
                   const QueueOptions& queue, OnFinished finished)
    : planner(the_planner),
      tenant_headers(std::move(headers)),
      engine_key(engines.api_key),
      large_bodies(std::max<std::size_t>(2, loops.size())),
      waiting_room(queue, large_bodies),
      on_finished(std::move(finished)),
      loops_(loops),
      next_request_id_(random_word() << 32) {
  for (const std::string& name : {tenant_headers.group, tenant_headers.salt, tenant_headers.priority}) {
    if (!std::ranges::all_of(name, [](unsigned char c) { return std::isalnum(c) || c == '-' || c == '_'; })) {
      throw std::invalid_argument(fmt::format("'{}' is not a header's name, such as x-tenant", name));
    }
  }
  for (std::size_t i = 0; i < loops.size(); ++i)
    per_loop_.push_back(std::make_unique<PerLoop>(loops[i], engines.client));
}

FrontEnd::~FrontEnd() {
  for (std::size_t i = 0; i < loops_.size(); ++i) {
    loops_[i].call([&] { per_loop_[i]->stop.request_stop(); });
    loops_[i].call(per_loop_[i]->checks.join());
    loops_[i].call([&] { per_loop_[i].reset(); });
  }
}

std::string FrontEnd::new_request_id() { return fmt::format("{:016x}", next_request_id_++); }

api::Tenant FrontEnd::read_tenant(const http::Request& request) const {
  const auto salt = trusted_header(request, tenant_headers.salt);
  return {.routing_group = trusted_header(request, tenant_headers.group).value_or(""),
          .salt = salt ? tenant_salt(*salt) : std::string(),
          .own_group_only = !tenant_headers.group.empty()};
}

Ticket FrontEnd::read_ticket(const http::Request& request) const {
  Ticket ticket{.tenant = std::string(trusted_header(request, tenant_headers.salt).value_or("")),
                .bytes = request.body.size() + LargeBodies::working_bytes(request.body)};
  // The other half of the client's time is left for the worker.
  if (const std::optional<Duration> timeout = stated_timeout(request)) ticket.max_wait = *timeout / 2;
  const std::string_view text = trusted_header(request, tenant_headers.priority).value_or("0");
  const std::optional<std::int64_t> priority = whole_text_as<std::int64_t>(text);
  if (!priority) {
    throw RequestError(400,
                       fmt::format("the header {} must be an integer; the lowest goes first", tenant_headers.priority));
  }
  ticket.priority = *priority;
  return ticket;
}

http::Task<Plan> FrontEnd::make_plan(http::Exchange& exchange, Route route, std::string_view id) {
  const http::Request& request = exchange.request();
  IncomingRequest incoming{route, request.path, request.header("content-type"), request.body, id};
  incoming.tenant = read_tenant(request);
  incoming.refuses_transfers = !tenant_headers.group.empty() || !tenant_headers.salt.empty();
  incoming.transfer_header = find_bootstrap_header(request);
  // An upload is read where it lies, and takes no further memory.
  const bool is_upload = request.body.starts_with("--") && form_kind(incoming.content_type) == FormKind::multipart;
  if (!is_upload) LargeBodies::count_memory(exchange, request.body);

  std::optional<Plan> plan;
  const auto read = [&] { plan.emplace(planner, incoming); };
  co_await large_bodies.run(exchange, request.body, read);
  co_return std::move(*plan);
}

/// The engines' key is not lent to a client that nobody has authenticated for having an engine fetch its URLs.
std::string_view FrontEnd::authorization_for(const TokenizeCall& call, ClientKey client_key) const {
  return client_key && (engine_key.empty() || call.has_media) ? *client_key : engine_key.bearer();
}

http::Task<http::Reply> FrontEnd::send(http::EventLoop& loop, const TokenizeCall& call, std::string_view authorization,
                                       std::stop_token stop) {
  http::ClientRequest request{"POST", call.server.path, {}, call.body};
  if (!authorization.empty()) request.headers.push_back({"authorization", authorization});
  co_return co_await per_loop_[loop.index()]->client.fetch(*call.server.url, request, call.timeout, stop);
}

http::Task<FrontEnd::Check> FrontEnd::tokenize(Plan& plan, http::Exchange& exchange, ClientKey client_key) {
  std::optional<TokenizeCall> call;
  const auto prepare = [&] { call = plan.next_tokenize_call(Clock::now()); };
  while (plan.may_tokenize()) {
    co_await large_bodies.run(exchange, plan.request().body, prepare);
    if (!call) break;
    const http::Reply reply =
        co_await send(exchange.loop(), *call, authorization_for(*call, client_key), exchange.hang_up());
    if (exchange.hang_up().stop_requested()) break;
    call.reset();
    LargeBodies::count_memory(exchange, reply.body);
    const auto take = [&] { plan.take_tokenize_reply(tokenize_reply(reply), Clock::now()); };
    // Taking a reply may involve reading the request's messages again.
    const std::string_view larger =
        std::ranges::max(std::string_view(reply.body), plan.request().body, {}, std::ranges::size);
    co_await large_bodies.run(exchange, larger, take);
  }
  Check check{plan.take_check()};
  if (check.tokens) check.authorization = authorization_for(check.tokens->call(), client_key);
  co_return check;
}

http::Task<> FrontEnd::await_order(std::shared_ptr<Fetch> fetch, http::Exchange& exchange) {
  http::EventLoop& loop = exchange.loop();
  const auto taken = std::make_shared<http::Event>(loop);
  fetch->when_taken([&loop, waiter = std::weak_ptr(taken)] {
    loop.post([waiter] {
      if (const auto event = waiter.lock()) event->notify();
    });
  });
  co_await taken->wait(exchange.hang_up(), max_order_wait);
  fetch->when_taken(nullptr);
}

void FrontEnd::start(Check& check, http::EventLoop& loop) {
  if (!check.tokens) return;
  per_loop_[loop.index()]->checks.spawn(run_check(std::move(check.tokens), std::move(check.authorization), loop));
}

http::Task<> FrontEnd::run_check(std::unique_ptr<TokenCheck> check, std::string authorization, http::EventLoop& loop) {
  const std::stop_token stop = per_loop_[loop.index()]->stop.get_token();
  const http::Reply reply = co_await send(loop, check->call(), authorization, stop);
  const auto take = [&] { check->take_reply(tokenize_reply(reply), Clock::now()); };
  co_await large_bodies.run(loop, reply.body, take);
}

}  // namespace kvatlas
