// The steps of a request whose prompt one worker computes and another continues. docs/prefill-decode.md lists what
// happens after each kind of failure.

#include "base/random.hpp"
#include "forward.hpp"
#include "front/failures.hpp"
#include "net/header_lists.hpp"
#include "routing/openai/pair_bodies.hpp"

namespace kvatlas {
namespace {

/// A handoff has a number for each block, and a reply may echo the prompt with its logprobs.
constexpr std::size_t max_prefill_reply_bytes = std::size_t{64} << 20;

}  // namespace

http::Task<> Proxy::Forward::attempt_in_turn(Plan& plan, Dispatch& dispatch) {
  std::unique_ptr<Prefill> prefill = choose_prefill(plan);
  const auto for_prefill = [&] { return body_for_prefill(plan.body_for_worker(), plan.request().route); };
  if (prefill->state == Prefill::State::ready) co_await write_pair_body(for_prefill);
  while (prefill->state == Prefill::State::ready) co_await attempt_prefill(*prefill, pair_body_, exchange_.hang_up());
  end_prefill(*prefill);
  if (client_has_left()) co_return dispatch.abandon();

  prefill->reply.reserve(prefill->reply.size() + json_padding);
  const std::string_view handoff = prefill->state == Prefill::State::served ? read_handoff(prefill->reply) : "";
  if (handoff.empty()) {
    const std::string& error = prefill->record.error;
    dispatch.do_without_prefill(error.empty() ? "the prefill worker's reply has no kv_transfer_params" : error,
                                Clock::now());
    prefill.reset();
    co_await attempt(dispatch, plan.body_for_worker(), exchange_.hang_up());
    co_return;
  }
  note_prefill(*prefill);
  const auto for_decode = [&] { return with_handoff(plan.body_for_worker(), handoff); };
  co_await write_pair_body(for_decode);
  const HitReport hit = std::exchange(prefill, nullptr)->record.hit;
  co_await attempt(dispatch, *pair_body_, exchange_.hang_up());
  if (record_.prefill_source) record_.hit = hit;
}

// Either worker would wait for minutes for a partner that has gone. So when one attempt fails, the other is closed at
// once, and the next round meets in a new room.
http::Task<> Proxy::Forward::attempt_at_once(Plan& plan, Dispatch& dispatch) {
  const std::unique_ptr<Prefill> prefill = choose_prefill(plan);
  std::exception_ptr refusal;
  const auto is_undecided = [&] { return exchange_.status() == 0 && !moved_on_ && !refusal && !client_has_left(); };
  while (prefill->state == Prefill::State::ready && is_undecided()) {
    const Target& target = prefill->dispatch.target();
    const Meeting meeting{target.server->address.address.host, target.bootstrap_port, random_word() >> 2,
                          target.rank_header.empty() ? std::nullopt : std::optional(target.rank)};
    const auto for_both = [&] { return with_meeting(plan.body_for_worker(), meeting); };
    co_await write_pair_body(for_both);
    note_prefill(*prefill);

    std::stop_source stop_prefill;
    std::stop_source stop_decode;
    const std::stop_callback on_hang_up(exchange_.hang_up(), [&] {
      stop_prefill.request_stop();
      stop_decode.request_stop();
    });
    http::TaskGroup beside(exchange_.loop());
    beside.spawn(attempt_beside_decode(*prefill, stop_prefill.get_token(), stop_decode));
    try {
      co_await attempt(dispatch, *pair_body_, stop_decode.get_token());
    } catch (...) {
      refusal = std::current_exception();
    }
    if (moved_on_ || refusal || !record_.error.empty()) stop_prefill.request_stop();
    co_await beside.join();
  }
  end_prefill(*prefill);
  if (refusal) std::rethrow_exception(refusal);
  if (record_.prefill_source) record_.hit = prefill->record.hit;
  if (!is_undecided()) co_return;

  // No prefill worker is left. One that rejects the request speaks for the decode worker too.
  if (!failed_prefills_.empty() && failed_prefills_.back().failure.kind == FailureKind::rejected) {
    dispatch.abandon();
    throw RequestError(failed_prefills_.back().failure.status, prefill->record.error);
  }
  dispatch.do_without_prefill(prefill->record.error, Clock::now());
  moved_on_ = true;
}

http::Task<> Proxy::Forward::attempt_beside_decode(Prefill& prefill, std::stop_token stop,
                                                   std::stop_source stop_decode) {
  co_await attempt_prefill(prefill, pair_body_, std::move(stop));
  if (prefill.state != Prefill::State::served && exchange_.status() == 0) stop_decode.request_stop();
}

std::unique_ptr<Proxy::Forward::Prefill> Proxy::Forward::choose_prefill(Plan& plan) {
  DispatchOptions options = dispatch_options();
  options.only_prefills = true;
  auto prefill = std::make_unique<Prefill>(front_.planner, plan, options);
  try {
    prefill->dispatch.start(std::nullopt, Clock::now());
  } catch (const RequestError& error) {
    prefill->record.error = error.what();
    prefill->state = Prefill::State::failed;
  }
  return prefill;
}

/// Leaves the state at `ready` if the request has moved to another prefill worker.
http::Task<> Proxy::Forward::attempt_prefill(Prefill& prefill, std::shared_ptr<const std::string> body,
                                             std::stop_token stop) {
  Dispatch& dispatch = prefill.dispatch;
  http::Call call(front_.client_for(exchange_), stop);
  http::Timer watchdog(exchange_.loop());
  Time last_heard = Clock::now();
  watch(watchdog, call, dispatch, last_heard);

  Dispatch::Step step = Dispatch::Step::hold;
  std::optional<Failure> failure;
  prefill.reply.clear();
  const auto take = [&](std::string_view piece) {
    last_heard = Clock::now();
    if (prefill.reply.size() < max_prefill_reply_bytes) prefill.reply += piece;
    step = dispatch.on_piece(piece, call.done(), last_heard);
    return step != Dispatch::Step::move_on;
  };
  try {
    co_await send(call, dispatch.target(), prefill.record.fetch, *body);
    dispatch.on_head(call.head().status, http::is_event_stream(http::find_header(call.head().headers, "content-type")));
    co_await call.read(take);
  } catch (const http::CallFailed& failed) {
    failure = failure_of(failed.mishap, failed.what());
  }

  // Once the decode worker's reply has begun, the prefill has done its job.
  if (failure && (stop.stop_requested() || exchange_.status() != 0)) {
    prefill.state = Prefill::State::stopped;
    co_return;
  }
  try {
    if (failure) dispatch.on_failure(*failure, Clock::now());
  } catch (const RequestError& error) {
    prefill.record.error = error.what();
  }
  if (!prefill.record.error.empty()) {
    prefill.state = Prefill::State::failed;
  } else if (!failure && step != Dispatch::Step::move_on) {
    prefill.state = Prefill::State::served;
  } else {
    ++front_.counters.retries;
  }
}

http::Task<> Proxy::Forward::write_pair_body(std::function<std::string()> write) {
  const auto keep = [&] { pair_body_ = std::make_shared<const std::string>(write()); };
  co_await front_.large_bodies.run(exchange_, request_.body, keep);
}

void Proxy::Forward::note_prefill(const Prefill& prefill) {
  record_.prefill_source = prefill.record.source;
  record_.decision = prefill.record.decision;
  record_.fetch = prefill.record.fetch;
}

void Proxy::Forward::end_prefill(Prefill& prefill) {
  prefill.dispatch.abandon();
  std::ranges::copy(prefill.record.failed_attempts, std::back_inserter(failed_prefills_));
}

}  // namespace kvatlas
