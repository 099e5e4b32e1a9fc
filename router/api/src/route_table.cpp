#include "api/route_table.hpp"

#include <fmt/core.h>

#include <atomic>

#include "base/log.hpp"
#include "base/request_error.hpp"
#include "net/header_lists.hpp"
#include "routing/select/selector.hpp"

namespace kvatlas::api {
namespace {

Answer error_answer(int status, const char* text) {
  Answer answer{status, http::error_body("/", status, text)};
  if (status == 429 || status == 503) answer.headers.push_back({"Retry-After", "1"});
  return answer;
}

/// Call it while an exception is being handled.
Answer answer_to_exception() {
  try {
    throw;
  } catch (const RequestError& error) {
    return error_answer(error.status(), error.what());
  } catch (const std::invalid_argument& error) {
    return error_answer(400, error.what());
  } catch (const CatalogFull& error) {
    return error_answer(409, error.what());
  } catch (const DuplicateReservation& error) {
    return error_answer(409, error.what());
  } catch (const TooManyReservations& error) {
    return error_answer(503, error.what());
  } catch (const std::exception& error) {
    log::error("a request failed: {}", error.what());
    return error_answer(500, error.what());
  }
}

/// A read that has to wait for its turn is dropped if its client leaves meanwhile. A change is always carried out.
http::Task<Answer> answer_on(Executor& executor, const RouteTable::Handler& handler, const Call& call) {
  // The watch starts late, because a client that only closes its sending side looks like one that has left.
  constexpr Duration watch_after = std::chrono::milliseconds(100);
  std::atomic<bool> started = false;
  std::atomic<bool> client_left = false;
  std::optional<std::stop_callback<std::function<void()>>> watch;
  http::Timer timer(call.exchange.loop());
  if (call.request().method == "GET") {
    timer.start(watch_after, [&] {
      if (!started) watch.emplace(call.exchange.hang_up(), [&] { client_left = true; });
    });
  }
  Answer answer;
  co_await http::offload(call.exchange.loop(), executor, [&] {
    started = true;
    answer = client_left ? error_answer(499, "the client has left") : handler(call);
  });
  co_return answer;
}

/// Any web page can make its visitor's browser post to a service on loopback.
bool comes_from_another_site(const http::Request& request) {
  const std::string_view site = request.header("Sec-Fetch-Site");
  return site == "cross-site" || site == "same-site";
}

}  // namespace

std::optional<std::string_view> RouteTable::Route::match(std::string_view path) const {
  if (!tail) return path == head ? std::optional(std::string_view()) : std::nullopt;
  if (path.size() <= head.size() + tail->size() || !path.starts_with(head) || !path.ends_with(*tail))
    return std::nullopt;
  const std::string_view id = path.substr(head.size(), path.size() - head.size() - tail->size());
  return id.find('/') == std::string_view::npos ? std::optional(id) : std::nullopt;
}

void RouteTable::add(std::string_view method, std::string_view path, Access access, Handler handler) {
  add_route(method, path, access).handler = std::move(handler);
}

void RouteTable::add(std::string_view method, std::string_view path, Access access, WaitingHandler handler) {
  add_route(method, path, access).waiting_handler = std::move(handler);
}

void RouteTable::add(std::string_view method, std::string_view path, Access access, Executor& executor,
                     Handler handler) {
  add(method, path, access,
      [&executor, handler = std::move(handler)](const Call& call) { return answer_on(executor, handler, call); });
}

RouteTable::Route& RouteTable::add_route(std::string_view method, std::string_view path, Access access) {
  constexpr std::string_view placeholder = "{id}";
  const std::size_t at = path.find(placeholder);
  const auto tail = at == std::string_view::npos ? std::nullopt : std::optional(path.substr(at + placeholder.size()));
  return routes_.emplace_back(Route{method, path.substr(0, at), tail, access, make_meter_(std::string(path))});
}

const RouteTable::Route* RouteTable::find(const http::Request& request) const {
  for (const Route& route : routes_) {
    if (route.method == request.method && route.match(request.path)) return &route;
  }
  return nullptr;
}

void RouteTable::screen(http::Exchange& exchange) const {
  const http::Request& request = exchange.request();
  const Route* route = find(request);
  if (route == nullptr || route->access == Access::open) return;
  const bool guarded = route->access == Access::guarded || access_.guard_queries;
  const std::string compressed = http::compression_refusal(request.headers);
  const auto refuse = [&](int status, std::string_view text, http::Headers headers) {
    route->meter(status, {});
    exchange.reply_error(status, text, headers);
  };
  if (guarded && !access_.token.empty() &&
      !http::bearer_matches(request.header("Authorization"), access_.token.value())) {
    refuse(401, "this route needs a valid token in the header Authorization: Bearer TOKEN",
           {{"WWW-Authenticate", "Bearer"}});
  } else if (guarded && request.method != "GET" && comes_from_another_site(request)) {
    refuse(403, "a page of another site may not change this service", {});
  } else if (request.method == "POST" && !compressed.empty()) {
    refuse(415, compressed, {{"Accept-Encoding", "identity"}});
  }
}

http::Task<> RouteTable::handle(http::Exchange& exchange) const {
  const Route* route = find(exchange.request());
  if (route == nullptr) co_return refuse_unknown(exchange);
  const Call call{exchange, http::percent_decode(*route->match(exchange.request().path)), Clock::now()};
  Answer answer;
  try {
    LargeBodies::count_memory(exchange, call.request().body);
    if (route->handler) {
      const auto work = [&] { answer = route->handler(call); };
      co_await large_bodies_.run(exchange, call.request().body, work);
    } else {
      answer = co_await route->waiting_handler(call);
    }
  } catch (const std::exception&) {
    answer = answer_to_exception();
  }
  route->meter(answer.status, Clock::now() - call.start);
  if (exchange.status() == 0) exchange.reply(answer.status, answer.type, answer.body, answer.headers);
}

void RouteTable::refuse_unknown(http::Exchange& exchange) const {
  std::string allowed;
  for (const Route& route : routes_) {
    if (route.match(exchange.request().path)) allowed.append(allowed.empty() ? "" : ", ").append(route.method);
  }
  if (allowed.empty()) return exchange.reply_error(404, "there is no such route; /openapi.json lists them");
  exchange.reply_error(405, fmt::format("this route takes {}", allowed), {{"Allow", allowed}});
}

}  // namespace kvatlas::api
