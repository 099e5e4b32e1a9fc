#include "forward.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "front/failures.hpp"
#include "header_rules.hpp"
#include "net/header_lists.hpp"

namespace kvatlas {

Proxy::Forward::Forward(Proxy& proxy, http::Exchange& exchange)
    : proxy_(proxy), options_(proxy.options_), exchange_(exchange), request_(exchange.request()) {
  ++proxy_.active_requests_;
  request_id_ = request_.header(request_id_header);
  if (request_id_.empty()) request_id_ = fmt::format("{:016x}", proxy_.next_request_id_++);
}

Proxy::Forward::~Forward() {
  proxy_.front_.start(check_, exchange_.loop());
  record_.failed_attempts.insert(record_.failed_attempts.begin(), failed_prefills_.begin(), failed_prefills_.end());
  record_.request_id = request_id_;
  record_.path = request_.path;
  record_.status = exchange_.status() == 0 ? 499 : exchange_.status();
  record_.total = Clock::now() - record_.arrived;
  if (options_.on_finished) options_.on_finished(std::move(record_));
  proxy_.count_reply(exchange_);
  --proxy_.active_requests_;
}

http::Task<> Proxy::Forward::run(Route route) {
  try {
    Ticket ticket = proxy_.front_.read_ticket(request_);
    Plan plan = co_await proxy_.front_.make_plan(exchange_, route, request_id_);
    // With a token of the proxy's own, the client's Authorization header is not meant for the engines.
    const auto client_key = options_.token.empty() ? std::optional(request_.header("authorization")) : std::nullopt;
    const Time planned = Clock::now();
    check_ = co_await proxy_.front_.tokenize(plan, exchange_, client_key);
    record_.tokenizing = Clock::now() - planned;
    if (client_has_left()) co_return;

    Dispatch dispatch(proxy_.front_.planner, plan, record_, dispatch_options());
    const WaitingRoom::Attempt start = [&](const Patience& patience, Time now) {
      return dispatch.start(options_.shadow ? std::nullopt : std::optional(patience), now);
    };
    co_await proxy_.front_.waiting_room.pass(exchange_, ticket, start, record_.queued);
    record_.routing = Clock::now() - record_.arrived - record_.tokenizing - record_.queued.value_or(Duration::zero());
    if (client_has_left()) co_return;
    if (options_.shadow) co_return reply_with_choice(dispatch);
    do {
      moved_on_ = false;
      const Pairing pairing = dispatch.target().pairing;
      if (pairing == Pairing::none) co_await attempt(dispatch, plan.body_for_worker(), exchange_.hang_up());
      if (pairing == Pairing::in_turn) co_await attempt_in_turn(plan, dispatch);
      if (pairing == Pairing::at_once) co_await attempt_at_once(plan, dispatch);
      proxy_.retries_ += moved_on_;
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
  http::Call call(proxy_.front_.client_for(exchange_), stop);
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
    ++proxy_.broken_replies_;
  }
}

http::Task<> Proxy::Forward::send(http::Call& call, const Target& target, std::shared_ptr<Fetch> fetch,
                                  std::string_view body) {
  if (fetch) co_await FrontEnd::await_order(std::move(fetch), exchange_);
  const std::string rank = std::to_string(target.rank);
  http::ClientRequest upstream{
      request_.method, request_.target,
      headers_for_worker(request_.headers, proxy_.front_.tenant_headers, !options_.token.empty()), body};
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
    exchange_.release_body();
    pair_body_.reset();
    proxy_.front_.start(check_, exchange_.loop());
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

bool Proxy::Forward::client_has_left() {
  const bool left = exchange_.hang_up().stop_requested();
  proxy_.hang_ups_ += left;
  record_.client_left = left;
  return left;
}

void Proxy::Forward::begin_reply(int status, std::vector<http::Header> headers, std::optional<std::uint64_t> length) {
  const std::string rank = std::to_string(record_.source->dp_rank);
  const std::string cached_tokens = std::to_string(record_.decision.cached_tokens);
  const std::string queue_ms = std::to_string(record_.queued.value_or(Duration::zero()) / std::chrono::milliseconds(1));
  if (may_see_choice(status)) {
    headers.push_back({"x-kvatlas-queue-ms", queue_ms});
    headers.push_back({"x-kvatlas-worker", record_.source->worker});
    headers.push_back({"x-kvatlas-dp-rank", rank});
    headers.push_back({"x-kvatlas-cached-tokens", cached_tokens});
    if (record_.prefill_source) headers.push_back({"x-kvatlas-prefill-worker", record_.prefill_source->worker});
  }
  if (http::find_header(headers, request_id_header).empty()) headers.push_back({request_id_header, request_id_});
  exchange_.begin(status, {}, headers, length);
}

/// The choice of worker and the expected hit tell whether someone has sent this prompt before. A client learns them
/// only if it is allowed in, which without the proxy's own token is for the engine to say.
bool Proxy::Forward::may_see_choice(int engine_status) const {
  if (engine_status == 401 || engine_status == 403 || engine_status == 407) return false;
  if (options_.score_tokens.empty()) return true;
  if (!options_.shadow) return engine_status < 300;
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
      !may_see_choice(200)
          ? R"({"shadow":true})"
          : fmt::format(R"({{"shadow":true,"worker_id":{},"dp_rank":{},"prompt_tokens":{},"cached_tokens":{},)"
                        R"("best_cached_tokens":{},"reason":"{}"}})",
                        record_.integer_id ? worker : json_string(worker), target.key().dp_rank, decision.prompt_tokens,
                        decision.cached_tokens, decision.best_cached_tokens, decision.reason);
  begin_reply(200, {{"content-type", http::json_type}}, body.size());
  exchange_.end(body);
}

void Proxy::Forward::refuse(const RequestError& error) {
  record_.error = error.what();
  std::vector<http::Header> headers{{request_id_header, request_id_}};
  proxy_.unserved_ += error.status() == 503;
  if (error.status() == 503 || error.status() == 429) headers.push_back({"retry-after", "1"});
  exchange_.reply_error(error.status(), error.what(), headers);
}

http::Task<> Proxy::forward(http::Exchange& exchange, Route route) {
  Forward request(*this, exchange);
  co_await request.run(route);
}

}  // namespace kvatlas
