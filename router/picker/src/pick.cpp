#include "pick.hpp"

#include <charconv>

#include "base/request_error.hpp"
#include "net/header_lists.hpp"

namespace kvatlas::picker {

http::Task<bool> Pick::run() {
  try {
    const DispatchOptions options{.through_gateway = true, .subset = gateway_.subset()};
    const bool has_worker = co_await choose_worker(route(), request_.header("authorization"), options);
    if (!has_worker) co_return false;
  } catch (const RequestError& error) {
    refuse(error);
    co_return true;
  }
  if (record_.fetch) co_await FrontEnd::await_order(record_.fetch, exchange_);
  co_await gateway_.send_on(name_worker(), plan_->body_for_worker());
  co_await follow_reply();
  co_return true;
}

/// Which paths reach the workers is for the gateway's routes to say. Those without a prompt are routed by load.
Route Pick::route() const {
  const Route route = classify(request_.path, {});
  if (route == Route::stored_response) return route;
  if (!is_routed_by_prompt(route) || request_.body.empty()) return Route::other;
  if (const std::string why = http::compression_refusal(request_.headers); !why.empty()) throw RequestError(415, why);
  return route;
}

wire::ProcessingResponse Pick::name_worker() const {
  const Target& target = dispatch_->target();
  wire::ProcessingResponse message;
  set_destination(message, target.endpoints);
  wire::HeaderMutation& changes = header_changes(*message.mutable_request_headers());
  for (const std::string_view name :
       std::initializer_list<std::string_view>{rank_header, front_.tenant_headers.group, front_.tenant_headers.salt}) {
    if (!name.empty() && name != target.rank_header && !request_.header(name).empty())
      changes.add_remove_headers(std::string(name));
  }
  if (!target.rank_header.empty()) set_header(changes, target.rank_header, std::to_string(target.rank));
  if (request_.header(request_id_header).empty()) set_header(changes, request_id_header, request_id_);
  if (const std::size_t size = plan_->body_for_worker().size(); size != request_.body.size())
    set_header(changes, "content-length", std::to_string(size));
  return message;
}

http::Task<> Pick::follow_reply() {
  const GatewayStream::Take until_begun = [this](wire::ProcessingRequest& message) {
    pass_on(message);
    return !has_begun_;
  };
  const GatewayStream::Take until_ended = [this](wire::ProcessingRequest& message) {
    pass_on(message);
    return !has_ended_;
  };
  co_await gateway_.stream.read(until_begun);
  if (has_begun_) on_reply_begun();
  if (!has_ended_) co_await gateway_.stream.read(until_ended);
  // A gateway ends the stream in the same way if the worker breaks off. The health checks tell whether it did.
  if (!has_ended_) note_hang_up();
}

void Pick::pass_on(wire::ProcessingRequest& message) {
  wire::ProcessingResponse answer;
  if (message.has_response_headers()) {
    on_reply_head(message, header_changes(*answer.mutable_response_headers()));
    if (message.response_headers().end_of_stream()) on_reply_piece({}, true);
  } else if (message.has_response_body()) {
    on_reply_piece(message.response_body().body(), message.response_body().end_of_stream());
    piece_of(*answer.mutable_response_body()).Swap(message.mutable_response_body());
  } else if (message.has_response_trailers()) {
    on_reply_piece({}, true);
    answer.mutable_response_trailers();
  } else {
    return;
  }
  gateway_.stream.write(std::move(answer));
}

void Pick::on_reply_head(const wire::ProcessingRequest& message, wire::HeaderMutation& changes) {
  if (gateway_.status() != 0) return;
  const std::vector<http::Header> headers = read_headers(message.response_headers());
  const std::string_view status_text = http::find_header(headers, ":status");
  int status = 200;
  std::from_chars(status_text.data(), status_text.data() + status_text.size(), status);
  gateway_.note_status(std::clamp(status, 100, 599));

  const std::string served = read_served_endpoint(message);
  is_judged_ = served.empty() || dispatch_->on_served_by(served, Clock::now());
  front_.counters.retries += record_.failed_attempts.size();
  if (is_judged_) dispatch_->on_head(status, http::is_event_stream(http::find_header(headers, "content-type")));
  if (is_judged_ && may_see_choice(status, scores_are_secret_)) {
    for (const auto& [name, value] : choice_headers()) set_header(changes, name, value);
  } else {
    for (const std::string_view name : {worker_reply_header, rank_reply_header, hit_reply_header})
      changes.add_remove_headers(std::string(name));
  }
}

// The gateway has already given its client the head, so no piece is held back, whatever the dispatch says.
void Pick::on_reply_piece(std::string_view piece, bool last) {
  // After the last piece this ends the load, so the client's next request finds it gone.
  const bool is_undecided = is_judged_ && dispatch_->on_piece(piece, last, Clock::now()) == Dispatch::Step::hold;
  has_begun_ = !is_undecided || last;
  has_ended_ = last;
}

}  // namespace kvatlas::picker
