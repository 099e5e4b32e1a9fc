// The life of a proxied request: plan, wait, send, retry, relay. The decisions are made by its Plan and its Dispatch,
// and this class carries them out over HTTP. forward.cpp tells it from top to bottom, and forward_pair.cpp adds the
// steps for a request that two workers share.
#pragma once

#include "front/routed_request.hpp"
#include "proxy/proxy.hpp"

namespace kvatlas {

class Proxy::Forward : RoutedRequest {
 public:
  Forward(Proxy& proxy, http::Exchange& exchange);
  ~Forward();

  http::Task<> run(Route route);

 private:
  /// The request's part on a prefill worker. It has a dispatch of its own, which may try several.
  struct Prefill {
    enum class State : std::uint8_t { ready, served, failed, stopped };

    Prefill(Planner& planner, Plan& plan, const DispatchOptions& options) : dispatch(planner, plan, record, options) {}

    RequestRecord record{.arrived = Clock::now()};
    Dispatch dispatch;
    State state = State::ready;
    std::string reply;
  };

  DispatchOptions dispatch_options() const;
  /// It ends without a word to the dispatch if `stop` is requested.
  http::Task<> attempt(Dispatch& dispatch, std::string_view body, std::stop_token stop);
  http::Task<> send(http::Call& call, const Target& target, std::shared_ptr<Fetch> fetch, std::string_view body);
  bool relay(const http::Call& call, Dispatch& dispatch, std::string_view piece);
  void watch(http::Timer& timer, http::Call& call, Dispatch& dispatch, const Time& last_heard);
  void begin_reply(int status, std::vector<http::Header> headers, std::optional<std::uint64_t> length);
  bool shows_choice(int engine_status) const;
  void reply_with_choice(Dispatch& dispatch);

  // forward_pair.cpp
  /// Both take the place of attempt(), and go on until the decode worker's attempt has ended.
  http::Task<> attempt_in_turn(Plan& plan, Dispatch& dispatch);
  http::Task<> attempt_at_once(Plan& plan, Dispatch& dispatch);
  std::unique_ptr<Prefill> choose_prefill(Plan& plan);
  http::Task<> attempt_prefill(Prefill& prefill, std::shared_ptr<const std::string> body, std::stop_token stop);
  http::Task<> attempt_beside_decode(Prefill& prefill, std::stop_token stop, std::stop_source stop_decode);
  http::Task<> write_pair_body(std::function<std::string()> write);
  /// Shows the prefill worker's choice and hit as the request's own.
  void note_prefill(const Prefill& prefill);
  void end_prefill(Prefill& prefill);

  Proxy& proxy_;
  const ProxyOptions& options_;

  /// When the present worker last sent anything.
  Time last_heard_;
  /// The start of the present reply, while it is too early to tell whether that is a failure.
  std::string held_;
  bool moved_on_ = false;
  /// The body as the proxy has changed it for a pair. It is dropped when the reply begins.
  std::shared_ptr<const std::string> pair_body_;
  std::vector<FailedAttempt> failed_prefills_;
};

}  // namespace kvatlas
