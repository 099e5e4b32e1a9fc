#include "routing/dispatch.hpp"

#include <algorithm>

#include "base/log.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t max_workers_tried = 32;

/// vLLM refuses a rank that is not behind the URL's own front end, which a rank with a URL to itself always is.
bool wants_rank_header(const FleetPool& pool, const FleetSource& source) {
  if (source.key().dp_rank == 0) return true;
  bool has_other_url = false;
  for (const FleetSource& other : pool.sources) {
    if (&other == &source) continue;
    if (other.url == source.url) return true;
    has_other_url = has_other_url || other.key().worker == source.key().worker;
  }
  return !has_other_url;
}

}  // namespace

Dispatch::Dispatch(Planner& planner, Plan& plan, RequestRecord& record, Time now, bool needs_url)
    : planner_(planner), plan_(plan), record_(record), needs_url_(needs_url) {
  Choice choice = choose(now);
  if (!choice) {
    const Query asked = query();
    const bool has_left =
        choice.status == 404 && planner_.recent_models().contains(asked.model, asked.routing_group, now);
    throw RequestError(has_left ? 503 : choice.status, choice.refusal);
  }
  adopt(std::move(choice), now);
}

Query Dispatch::query() const {
  Query query = plan_.query();
  query.needs_url = needs_url_;
  query.excluded_urls = tried_urls_;
  return query;
}

Choice Dispatch::choose(Time now) {
  if (const auto home = planner_.response_homes().find(plan_.stored_response())) {
    Query pinned = query();
    if (pinned.model.empty()) pinned.model = home->model;
    pinned.worker = home->worker;
    pinned.dp_rank = home->dp_rank;
    Choice choice = planner_.route(pinned, now);
    if (choice && choice.source->address) return choice;
    choice.reservation.cancel();
  }
  return planner_.route(query(), now);
}

void Dispatch::adopt(Choice choice, Time now) {
  const FleetSource& source = *choice.source;
  planner_.recent_models().note(source.key().model, source.key().routing_group, now);
  reservation_.cancel();
  reservation_ = std::move(choice.reservation);
  record_.source = source.key();
  record_.integer_id = source.integer_id;
  record_.text_only = choice.prompt.text_only;
  record_.decision = choice.decision;
  target_ = {.cache = source.cache,
             .integer_id = source.integer_id,
             .url = source.url,
             .address = source.address.value_or(Url()),
             .rank_header = wants_rank_header(*choice.pool, source) ? source.engine->rank_header : "",
             .decision = std::move(choice.decision)};
}

bool Dispatch::may_retry(bool reached) const {
  return tried_urls_.size() < max_workers_tried && (!reached || failed_deliveries_ < planner_.options().max_retries);
}

std::optional<Choice> Dispatch::move_on(std::string_view reason, bool reached, Time now) {
  tried_urls_.push_back(target_.url);
  Choice choice = planner_.route(query(), now);
  if (!choice) {
    tried_urls_.pop_back();
    return choice;
  }
  log::debug("request {} leaves worker {}: {}", plan_.request().id, target_.key().worker, reason);
  failed_deliveries_ += reached;
  record_.failed_attempts.push_back(
      {target_.key(), {reached ? FailureKind::closed : FailureKind::connect, std::string(reason)}, true});
  adopt(std::move(choice), now);
  return std::nullopt;
}

void Dispatch::on_failure(const std::string& reason, bool reached, Time now) {
  if (!reached) planner_.fleet().set_health(target_.url, Health::failing, reason);
  const std::string what = fmt::format("worker {} failed: {}", target_.key().worker, reason);
  if (!may_retry(reached)) {
    reservation_.cancel();
    throw RequestError(502, fmt::format("{} (after {} retries)", what, retries()));
  }
  if (const auto refused = move_on(reason, reached, now)) {
    reservation_.cancel();
    throw RequestError(503, fmt::format("{}; {}", what, refused->refusal));
  }
}

bool Dispatch::retries_after(int status, Time now) {
  return status >= 502 && status <= 504 && may_retry(true) && !move_on("it is unavailable", true, now);
}

bool Dispatch::target_is_unresponsive() const {
  const auto view = planner_.fleet().view();
  const FleetPool* pool = view->pool(target_.key().model, target_.key().routing_group);
  return pool != nullptr && std::ranges::any_of(pool->sources, [&](const FleetSource& source) {
           return source.cache == target_.cache && source.health == Health::unresponsive;
         });
}

bool Dispatch::can_retry(Time now) const { return may_retry(true) && planner_.survey(query(), now).status == 200; }

void Dispatch::on_first_piece(int status, bool is_stream, std::string_view piece, Time now) {
  if (status >= 300) reservation_.cancel();
  if (status >= 400) record_.error = fmt::format("status {}", status);
  record_.streamed = is_stream;
  if (is_stream) record_.first_output = now - record_.arrived;
  if (is_stream) reservation_.prefill_complete(now);
  if (status == 200 && plan_.request().path == "/v1/responses")
    planner_.response_homes().remember(piece, target_.key());
  plan_.release_prompt();
}

void Dispatch::finish(Time now) {
  Usage usage = plan_.usage_applies() ? usage_.usage() : Usage();
  planner_.complete_usage(usage, target_.url);
  record_.usage = usage;
  record_.hit = reservation_.finish(now, usage);
}

}  // namespace kvatlas
