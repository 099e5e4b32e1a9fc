#include "front/routed_request.hpp"

#include "base/request_error.hpp"

namespace kvatlas {

RoutedRequest::RoutedRequest(FrontEnd& front, http::Exchange& exchange)
    : front_(front), exchange_(exchange), request_(exchange.request()) {
  ++front_.counters.active_requests;
  request_id_ = request_.header(request_id_header);
  if (request_id_.empty()) request_id_ = front_.new_request_id();
}

RoutedRequest::~RoutedRequest() {
  dispatch_.reset();
  front_.start(check_, exchange_.loop());
  record_.request_id = request_id_;
  record_.path = request_.path;
  record_.status = exchange_.status() == 0 ? client_left_status : exchange_.status();
  record_.total = Clock::now() - record_.arrived;
  front_.on_finished(std::move(record_));
  front_.counters.count_reply(exchange_.status());
  --front_.counters.active_requests;
}

http::Task<bool> RoutedRequest::choose_worker(Route route, FrontEnd::ClientKey client_key, DispatchOptions options) {
  Ticket ticket = front_.read_ticket(request_);
  Plan plan = co_await front_.make_plan(exchange_, route, request_id_);
  plan_.emplace(std::move(plan));
  const Time planned = Clock::now();
  check_ = co_await front_.tokenize(*plan_, exchange_, client_key);
  record_.tokenizing = Clock::now() - planned;
  if (client_has_left()) co_return false;

  dispatch_.emplace(front_.planner, *plan_, record_, options);
  // A request that is only scored never waits.
  const WaitingRoom::Attempt start = [&](const Patience& patience, Time now) {
    return dispatch_->start(options.needs_url ? std::optional(patience) : std::nullopt, now);
  };
  co_await front_.waiting_room.pass(exchange_, ticket, start, record_.queued);
  record_.routing = Clock::now() - record_.arrived - record_.tokenizing - record_.queued.value_or(Duration::zero());
  co_return !client_has_left();
}

bool RoutedRequest::client_has_left() {
  if (exchange_.hang_up().stop_requested()) note_hang_up();
  return record_.client_left;
}

void RoutedRequest::note_hang_up() { front_.counters.hang_ups += !std::exchange(record_.client_left, true); }

void RoutedRequest::on_reply_begun() {
  exchange_.release_body();
  front_.start(check_, exchange_.loop());
}

void RoutedRequest::refuse(const RequestError& error) {
  dispatch_.reset();
  record_.error = error.what();
  front_.counters.unserved += error.status() == 503;
  exchange_.reply_refusal(error.status(), error.what(), {{request_id_header, request_id_}});
}

bool RoutedRequest::may_see_choice(int engine_status, bool scores_are_secret) {
  return scores_are_secret ? engine_status < 300 : engine_status != 401 && engine_status != 403 && engine_status != 407;
}

std::vector<std::pair<std::string_view, std::string>> RoutedRequest::choice_headers() const {
  const auto queue_ms = record_.queued.value_or(Duration::zero()) / std::chrono::milliseconds(1);
  std::vector<std::pair<std::string_view, std::string>> headers{
      {"x-kvatlas-queue-ms", std::to_string(queue_ms)},
      {worker_reply_header, record_.source->worker},
      {rank_reply_header, std::to_string(record_.source->dp_rank)},
      {hit_reply_header, std::to_string(record_.decision.cached_tokens)}};
  if (record_.prefill_source) headers.emplace_back("x-kvatlas-prefill-worker", record_.prefill_source->worker);
  return headers;
}

}  // namespace kvatlas
