#include "forward.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "front/failures.hpp"
#include "header_rules.hpp"
#include "net/header_lists.hpp"

namespace kvatlas {

Proxy::Forward::Forward(Proxy& proxy, http::Exchange& exchange)
    : RoutedRequest(proxy.front_, exchange), proxy_(proxy), options_(proxy.options_) {}

Proxy::Forward::~Forward() {
  record_.failed_attempts.insert(record_.failed_attempts.begin(), failed_prefills_.begin(), failed_prefills_.end());
}

http::Task<> Proxy::Forward::run(Route route) {
  try {
    // With a token of the proxy's own, the client's Authorization header is not meant for the engines.
    const auto client_key = options_.token.empty() ? std::optional(request_.header("authorization")) : std::nullopt;
    const DispatchOptions options = dispatch_options();
    const bool has_worker = co_await choose_worker(route, client_key, options);
    if (!has_worker) co_return;
    Plan& plan = *plan_;
    Dispatch& dispatch = *dispatch_;
    if (options_.shadow) co_return reply_with_choice(dispatch);
    do {
      moved_on_ = false;
      const Pairing pairing = dispatch.target().pairing;
      if (pairing == Pairing::none) co_await attempt(dispatch, plan.body_for_worker(), exchange_.hang_up());
      if (pairing == Pairing::in_turn) co_await attempt_in_turn(plan, dispatch);
      if (pairing == Pairing::at_once) co_await attempt_at_once(plan, dispatch);
      front_.counters.retries += moved_on_;
    } while (moved_on_);
  } catch (const RequestError& error) {
    refuse(error);
  }
}

DispatchOptions Proxy::Forward::dispatch_options() const {
  return {!options_.shadow, options_.reply_timeout, options_.frozen_timeout};
}

/// Sends the request to the dispatch's present target. Nothing reaches the client before the engine's first output,
/// so the request can still move to another worker all through its prefill.
http::Task<> Proxy::Forward::attempt(Dispatch& dispatch, std::string_view body, std::stop_token stop) {
  held_.clear();
  http::Call call(front_.client_for(exchange_), stop);
  http::Timer watchdog(exchange_.loop());
  last_heard_ = Clock::now();
  watch(watchdog, call, dispatch, last_heard_);
  try {
    co_await send(call, dispatch.target(), record_.fetch, body);
    dispatch.on_head(call.head().status, http::is_event_stream(http::find_header(call.head().headers, "content-type")));
    while (!call.done() && !moved_on_) {
      last_heard_ = Clock::now();
      co_await call.read([&](std::string_view piece) { return relay(call, dispatch, piece); });
      // Nothing is read while a slow client catches up, so the worker slows down too, and its silence is no fault.
      last_heard_ = Time::max();
      co_await exchange_.flush();
    }
  } catch (const http::CallFailed& failure) {
    if (client_has_left() || stop.stop_requested()) co_return;
    dispatch.on_failure(failure_of(failure.mishap, failure.what()), Clock::now());
    moved_on_ = exchange_.status() == 0;
    if (moved_on_) co_return;
    log::warn("request {} is cut short: {}", request_id_, record_.error);
    ++front_.counters.broken_replies;
  }
}

http::Task<> Proxy::Forward::send(http::Call& call, const Target& target, std::shared_ptr<Fetch> fetch,
                                  std::string_view body) {
  if (fetch) co_await FrontEnd::await_order(std::move(fetch), exchange_);
  const std::string rank = std::to_string(target.rank);
  http::ClientRequest upstream{request_.method, request_.target,
                               headers_for_worker(request_.headers, front_.tenant_headers, !options_.token.empty()),
                               body};
  const std::string_view authorization = proxy_.engine_authorization(request_);
  if (!authorization.empty()) upstream.headers.push_back({"authorization", authorization});
  if (!target.rank_header.empty()) upstream.headers.push_back({target.rank_header, rank});
  upstream.headers.push_back({request_id_header, request_id_});
  co_await call.send(target.server->address, upstream);
}

/// Passes one piece of the reply on. False if reading should pause: the client is behind, or the request has moved.
bool Proxy::Forward::relay(const http::Call& call, Dispatch& dispatch, std::string_view piece) {
  last_heard_ = Clock::now();
  // After the last piece this ends the load, so the client's next request finds it gone.
  const Dispatch::Step step = dispatch.on_piece(piece, call.done(), last_heard_);
  moved_on_ = step == Dispatch::Step::move_on;
  if (step != Dispatch::Step::relay) {
    held_ += piece;
    return !moved_on_;
  }
  std::string start;
  if (exchange_.status() == 0) {
    begin_reply(call.head().status, headers_for_client(call.head().headers), call.head().content_length);
    on_reply_begun();
    pair_body_.reset();
    start.swap(held_);
    if (!start.empty()) piece = start.append(piece);
  }
  if (!call.done()) return exchange_.write(piece);
  exchange_.end(piece);
  return true;
}

/// Aborts the call if its worker has frozen with the connection open.
void Proxy::Forward::watch(http::Timer& timer, http::Call& call, Dispatch& dispatch, const Time& last_heard) {
  timer.start(std::min<Duration>(std::chrono::seconds(1), options_.reply_timeout), [&, this] {
    const std::string_view reason = dispatch.why_to_give_up(last_heard, Clock::now());
    reason.empty() ? watch(timer, call, dispatch, last_heard) : call.abort(std::string(reason));
  });
}

void Proxy::Forward::begin_reply(int status, std::vector<http::Header> headers, std::optional<std::uint64_t> length) {
  const auto choice = choice_headers();
  if (shows_choice(status)) {
    for (const auto& [name, value] : choice) headers.push_back({name, value});
  }
  if (http::find_header(headers, request_id_header).empty()) headers.push_back({request_id_header, request_id_});
  exchange_.begin(status, {}, headers, length);
}

/// In shadow mode no engine vouches for the client, so a token must.
bool Proxy::Forward::shows_choice(int engine_status) const {
  const bool scores_are_secret = !options_.score_tokens.empty();
  if (!options_.shadow || !scores_are_secret) return may_see_choice(engine_status, scores_are_secret);
  return !options_.token.empty() || std::ranges::any_of(options_.score_tokens, [&](const Secret& token) {
    return !token.empty() && http::bearer_matches(request_.header("authorization"), token.value());
  });
}

void Proxy::Forward::reply_with_choice(Dispatch& dispatch) {
  dispatch.finish_scoring(Clock::now());
  const Target& target = dispatch.target();
  const Decision& decision = record_.decision;
  const std::string& worker = target.key().worker;
  const std::string body =
      !shows_choice(200)
          ? R"({"shadow":true})"
          : fmt::format(R"({{"shadow":true,"worker_id":{},"dp_rank":{},"prompt_tokens":{},"cached_tokens":{},)"
                        R"("best_cached_tokens":{},"reason":"{}"}})",
                        record_.integer_id ? worker : json_string(worker), target.key().dp_rank, decision.prompt_tokens,
                        decision.cached_tokens, decision.best_cached_tokens, decision.reason);
  begin_reply(200, {{"content-type", http::json_type}}, body.size());
  exchange_.end(body);
}

http::Task<> Proxy::forward(http::Exchange& exchange, Route route) {
  Forward request(*this, exchange);
  co_await request.run(route);
}

}  // namespace kvatlas
