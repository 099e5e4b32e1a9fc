// The life of a proxied request, from top to bottom: plan, send, retry, relay.
// The decisions are made by its Plan and its Dispatch. This file carries them out over HTTP.

#include <algorithm>

#include "base/log.hpp"
#include "header_rules.hpp"
#include "proxy/proxy.hpp"
#include "routing/dispatch.hpp"

namespace kvatlas {

class Proxy::Forward {
 public:
  Forward(Proxy& proxy, http::Exchange& exchange)
      : proxy_(proxy), options_(proxy.options_), exchange_(exchange), request_(exchange.request()) {
    ++proxy_.active_requests_;
    request_id_ = request_.header(request_id_header);
    if (request_id_.empty()) request_id_ = fmt::format("{:016x}", proxy_.next_request_id_++);
  }

  ~Forward() {
    record_.request_id = request_id_;
    record_.path = request_.path;
    record_.status = exchange_.status() == 0 ? 499 : exchange_.status();
    record_.total = Clock::now() - record_.arrived;
    if (options_.on_finished) options_.on_finished(std::move(record_));
    proxy_.count_reply(exchange_);
    --proxy_.active_requests_;
  }

  http::Task<> run(Route route) {
    try {
      IncomingRequest incoming{route, request_.path, request_.header("content-type"), request_.body, request_id_};
      proxy_.front_.read_tenant(request_, incoming);
      Plan plan(proxy_.front_.planner, incoming);
      // With a token of the proxy's own, the client's Authorization header is not meant for the engines.
      const std::string_view authorization = options_.token.empty() ? request_.header("authorization") : "";
      const Time planned = Clock::now();
      co_await proxy_.front_.tokenize(plan, exchange_, authorization);
      record_.tokenizing = Clock::now() - planned;
      if (client_has_left()) co_return;

      Dispatch dispatch(proxy_.front_.planner, plan, record_, Clock::now(), !options_.shadow);
      record_.routing = Clock::now() - record_.arrived - record_.tokenizing;
      if (options_.shadow) co_return reply_with_choice(dispatch);
      for (Outcome outcome = Outcome::moved_on; outcome == Outcome::moved_on;) {
        outcome = co_await attempt(plan, dispatch);
        proxy_.retries_ += outcome == Outcome::moved_on;
      }
    } catch (const RequestError& error) {
      refuse(error);
    }
  }

 private:
  enum class Outcome { ended, moved_on };

  /// Sends the request to the dispatch's present target. The reply's head is held back until its body's first byte, so
  /// the request can still move to another worker all through its prefill.
  http::Task<Outcome> attempt(Plan& plan, Dispatch& dispatch) {
    http::Call call(proxy_.front_.client_for(exchange_), exchange_.hang_up());
    http::Timer watchdog(exchange_.loop());
    last_heard_ = Clock::now();
    watch(watchdog, call, dispatch);
    try {
      co_await send(call, plan, dispatch.target());
      if (dispatch.retries_after(call.head().status, Clock::now())) co_return Outcome::moved_on;
      while (!call.done()) {
        last_heard_ = Clock::now();
        co_await call.read([&](std::string_view piece) { return relay(call, dispatch, piece); });
        // Nothing is read while a slow client catches up, so the worker slows down too, and its silence is no fault.
        last_heard_ = Time::max();
        co_await exchange_.flush();
      }
    } catch (const http::CallFailed& failure) {
      if (client_has_left()) co_return Outcome::ended;
      if (exchange_.status() == 0) {
        dispatch.on_failure(failure.what(), failure.reached, Clock::now());
        co_return Outcome::moved_on;
      }
      log::warn("request {} is cut short: worker {} failed: {}", request_id_, dispatch.target().key().worker,
                failure.what());
      ++proxy_.broken_replies_;
    }
    co_return Outcome::ended;
  }

  http::Task<> send(http::Call& call, Plan& plan, const Target& target) {
    const std::string rank = std::to_string(target.key().dp_rank);
    http::ClientRequest upstream{
        request_.method, request_.target,
        headers_for_worker(request_.headers, proxy_.front_.tenant_headers, !options_.token.empty()),
        plan.body_for_worker()};
    const std::string_view authorization = proxy_.engine_authorization(request_);
    if (!authorization.empty()) upstream.headers.push_back({"authorization", authorization});
    if (!target.rank_header.empty()) upstream.headers.push_back({target.rank_header, rank});
    upstream.headers.push_back({request_id_header, request_id_});
    co_await call.send(target.address, upstream);
  }

  /// Passes one piece of the reply on. False if the client has not taken all of it.
  bool relay(const http::Call& call, Dispatch& dispatch, std::string_view piece) {
    last_heard_ = Clock::now();
    if (exchange_.status() == 0) {
      const http::Head& head = call.head();
      begin_reply(head.status, headers_for_client(head.headers), head.content_length, dispatch.target());
      const bool is_stream = http::find_header(head.headers, "content-type").starts_with("text/event-stream");
      dispatch.on_first_piece(head.status, is_stream, piece, last_heard_);
      exchange_.release_body();
    }
    dispatch.on_piece(piece);
    if (!call.done()) return exchange_.write(piece);
    // The load ends first, so that the client's next request finds it gone.
    dispatch.finish(last_heard_);
    exchange_.end(piece);
    return true;
  }

  /// Aborts the call if its worker has frozen with the connection open.
  void watch(http::Timer& timer, http::Call& call, const Dispatch& dispatch) {
    timer.start(std::min<Duration>(std::chrono::seconds(1), options_.reply_timeout), [&, this] {
      const Time now = Clock::now();
      const bool relaying = exchange_.status() != 0;
      if (now - options_.reply_timeout >= last_heard_) {
        call.abort("it sent nothing within --reply-timeout");
      } else if (relaying && now - options_.frozen_timeout >= last_heard_ && dispatch.target_is_unresponsive()) {
        call.abort("its reply has stalled, and it does not answer its health checks");
      } else if (!relaying && dispatch.target_is_unresponsive() && dispatch.can_retry(now)) {
        call.abort("it does not answer");
      } else {
        watch(timer, call, dispatch);
      }
    });
  }

  bool client_has_left() {
    const bool left = exchange_.hang_up().stop_requested();
    proxy_.hang_ups_ += left;
    record_.client_left = left;
    return left;
  }

  void begin_reply(int status, std::vector<http::Header> headers, std::optional<std::uint64_t> length,
                   const Target& target) {
    const std::string rank = std::to_string(target.key().dp_rank);
    const std::string cached_tokens = std::to_string(target.decision.cached_tokens);
    if (may_see_choice(status)) {
      headers.push_back({"x-kvatlas-worker", target.key().worker});
      headers.push_back({"x-kvatlas-dp-rank", rank});
      headers.push_back({"x-kvatlas-cached-tokens", cached_tokens});
    }
    if (http::find_header(headers, request_id_header).empty()) headers.push_back({request_id_header, request_id_});
    exchange_.begin(status, {}, headers, length);
  }

  /// The choice of worker and the expected hit tell whether someone has sent this prompt before. A client learns them
  /// only if it is allowed in, which without the proxy's own token is for the engine to say.
  bool may_see_choice(int engine_status) const {
    if (engine_status == 401 || engine_status == 403 || engine_status == 407) return false;
    if (options_.score_tokens.empty()) return true;
    if (!options_.shadow) return engine_status < 300;
    return !options_.token.empty() || std::ranges::any_of(options_.score_tokens, [&](const Secret& token) {
      return !token.empty() && http::bearer_matches(request_.header("authorization"), token.value());
    });
  }

  void reply_with_choice(Dispatch& dispatch) {
    dispatch.finish(Clock::now());
    const Target& target = dispatch.target();
    const Decision& decision = target.decision;
    const std::string& worker = target.key().worker;
    const std::string body =
        !may_see_choice(200)
            ? R"({"shadow":true})"
            : fmt::format(R"({{"shadow":true,"worker_id":{},"dp_rank":{},"prompt_tokens":{},"cached_tokens":{},)"
                          R"("best_cached_tokens":{},"reason":"{}"}})",
                          target.integer_id ? worker : json_string(worker), target.key().dp_rank,
                          decision.prompt_tokens, decision.cached_tokens, decision.best_cached_tokens, decision.reason);
    begin_reply(200, {{"content-type", http::json_type}}, body.size(), target);
    exchange_.end(body);
  }

  void refuse(const RequestError& error) {
    record_.error = error.what();
    std::vector<http::Header> headers{{request_id_header, request_id_}};
    if (error.status() == 503) {
      ++proxy_.unserved_;
      headers.push_back({"retry-after", "1"});
    }
    exchange_.reply_error(error.status(), error.what(), headers);
  }

  Proxy& proxy_;
  const ProxyOptions& options_;
  http::Exchange& exchange_;
  const http::Request& request_;
  std::string request_id_;
  RequestRecord record_{.arrived = Clock::now()};
  /// When the present worker last sent anything.
  Time last_heard_;
};

http::Task<> Proxy::forward(http::Exchange& exchange, Route route) {
  Forward request(*this, exchange);
  co_await request.run(route);
}

}  // namespace kvatlas
