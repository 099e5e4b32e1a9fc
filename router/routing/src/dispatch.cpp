#include "routing/dispatch.hpp"

#include <algorithm>
#include <utility>

#include "base/log.hpp"
#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

constexpr std::size_t max_servers_tried = 32;
/// A search costs each server only a lookup.
constexpr std::size_t max_servers_searched = 512;
constexpr std::size_t max_reply_start_bytes = 1024;
/// A gateway gets the chosen endpoint and two more, as the proxy by default makes two retries.
constexpr std::size_t max_endpoints = 3;
/// Many of the runners-up may be other ranks, which cannot stand in.
constexpr std::size_t runners_up_considered = 32;
constexpr std::string_view responses_path = "/v1/responses";

bool was_delivered(const Failure& failure) {
  return failure.kind != FailureKind::connect && failure.kind != FailureKind::router;
}

/// Whether this is how a request would fail that had just crashed its worker.
bool may_be_crash(const Failure& failure) {
  return was_delivered(failure) && failure.kind != FailureKind::rejected && failure.status != 429;
}

/// The value of the header that selects the source behind its server.
std::uint32_t rank_at_server(const FleetSource& source) {
  return source.key().dp_rank - (source.engine->counts_ranks_locally ? source.server->first_rank.load() : 0);
}

/// Whether a request with the target's headers can reach the source.
bool takes_headers_of(const FleetSource& source, const Target& target) {
  return target.rank_header.empty() || rank_at_server(source) == target.rank;
}

std::vector<std::string> endpoints_for(const Target& target, const FleetSource& winner, const FleetPool& pool,
                                       std::span<const std::size_t> runners_up) {
  std::vector<std::string> endpoints{winner.endpoint};
  for (const std::size_t position : runners_up) {
    const FleetSource& other = pool.sources[position];
    if (endpoints.size() == max_endpoints) break;
    if (takes_headers_of(other, target) && std::ranges::count(endpoints, other.endpoint) == 0)
      endpoints.push_back(other.endpoint);
  }
  return endpoints;
}

/// Then a decode worker computes the rest sooner than a prefill worker could compute and send it.
bool is_nearly_cached(const Decision& decision) {
  const std::uint32_t rest = decision.effective_prefill_tokens;
  return rest <= std::min(decision.cached_tokens, std::clamp(decision.prompt_tokens / 10, 64U, 2048U));
}

}  // namespace

Dispatch::Dispatch(Planner& planner, Plan& plan, RequestRecord& record, const DispatchOptions& options)
    : planner_(planner), plan_(plan), record_(record), options_(options) {}

std::optional<Held> Dispatch::start(const std::optional<Patience>& patience, Time now) {
  if (fingerprint_ == 0) fingerprint_ = hash_bytes(plan_.request().body, hash_bytes(plan_.request().path));
  if (const std::size_t crashes = planner_.crash_guard().crashes(fingerprint_, now);
      crashes >= CrashGuard::max_crashes) {
    throw RequestError(
        422, fmt::format("{} workers crashed while serving this very request, so it is refused for {} minutes", crashes,
                         CrashGuard::memory / std::chrono::minutes(1)));
  }
  if (options_.needs_url && !options_.through_gateway && plan_.asks_for_transfer()) {
    const Choice survey = planner_.survey(query(), now);
    if (survey.pool != nullptr && survey.pool->has_roles)
      plan_.refuse_transfers("pairs prefill and decode workers itself");
  }
  Choice choice = choose_first(patience, now);
  if (std::optional<Held> held = choice.held()) return held;
  if (!choice) {
    const Query asked = query();
    const bool has_left =
        choice.status == 404 && planner_.recent_models().contains(asked.model, asked.routing_group, now);
    throw RequestError(has_left ? 503 : choice.status, choice.refusal);
  }
  if (!options_.only_prefills) planner_.retry_budget().on_request();
  adopt(std::move(choice), now);
  return std::nullopt;
}

Dispatch::~Dispatch() { leave_server(); }

Query Dispatch::query() const {
  Query query = plan_.query();
  query.needs_url = options_.needs_url;
  query.needs_endpoint = options_.through_gateway;
  query.subset = options_.subset;
  query.includes_drained = searching_;
  query.tried = tried_;
  query.part = part_;
  query.options.may_fetch = options_.needs_url;
  query.options.only_prefills = options_.only_prefills;
  if (options_.through_gateway) query.options.runners_up = runners_up_considered;
  return query;
}

Choice Dispatch::choose_first(const std::optional<Patience>& patience, Time now) {
  if (options_.only_prefills) return planner_.route(query(), now);
  const auto home = planner_.response_homes().find(plan_.stored_response());
  if (home && home->routing_group == query().routing_group) {
    Query at_home = query();
    if (at_home.model.empty()) at_home.model = home->model;
    at_home.worker = home->worker;
    at_home.dp_rank = home->dp_rank;
    Choice choice = planner_.route(at_home, now);
    pinned_ = choice && choice.source->server;
    const bool model_is_unknown = choice.pool == nullptr && !query().model.empty();
    if (pinned_ || model_is_unknown) return choice;
    choice.reservation.cancel();
  }
  // Another replica may have seen the response being made. Its worker is the one that does not answer 404.
  Query anywhere = query();
  if (plan_.stored_response().empty()) anywhere.options.patience = patience;
  Choice choice = planner_.route(anywhere, now);
  searching_ = !plan_.stored_response().empty();
  return choice;
}

void Dispatch::leave_server() {
  if (target_.server) --target_.server->requests;
}

void Dispatch::adopt(Choice choice, Time now) {
  const FleetSource& source = *choice.source;
  planner_.recent_models().note(source.key().model, source.key().routing_group, now);
  reservation_.cancel();
  reservation_ = std::move(choice.reservation);
  record_.source = source.key();
  record_.integer_id = source.integer_id;
  record_.text_only = choice.prompt.text_only;
  record_.fetch = std::move(choice.fetch);
  record_.prefill_source.reset();

  leave_server();
  target_ = {.cache = source.cache, .server = source.server, .bootstrap_port = source.bootstrap_port};
  sent_ = now;
  judge_.reset();
  usage_ = {};
  reply_start_.clear();
  const std::vector<std::size_t> runners_up = std::move(choice.decision.runners_up);
  record_.decision = std::move(choice.decision);
  if (!source.server) return;
  if (source.server->requests++ == 0) source.server->busy_since = now;
  // If only one rank is known, the server may have more, and it is left to balance them itself.
  if (source.server->has_several_ranks) target_.rank_header = source.engine->rank_header;
  target_.rank = rank_at_server(source);
  if (options_.through_gateway) target_.endpoints = endpoints_for(target_, source, *choice.pool, runners_up);

  const Pairing pairing = source.engine->pairing;
  if (source.role != Role::decode || part_ != Part::reply || !options_.needs_url || pairing == Pairing::none) return;
  if (!plan_.suits(pairing) || (!source.needs_partner() && is_nearly_cached(record_.decision))) return;
  target_.pairing = pairing;
  reservation_.prefill_elsewhere();
}

void Dispatch::do_without_prefill(std::string_view reason, Time now) {
  part_ = Part::whole;
  Choice choice = planner_.route(query(), now);
  if (!choice) {
    reservation_.cancel();
    throw RequestError(503, fmt::format("the prompt could not be prefilled: {}", reason));
  }
  log::debug("request {} goes without a prefill worker: {}", plan_.request().id, reason);
  adopt(std::move(choice), now);
}

/// A decode worker reports an error if its prefill worker has died or has let the KV go. The first such error is not
/// held against it. It then gets the request alone, or with a new partner if it needs one.
bool Dispatch::may_be_fault_of_prefill(const Failure& failure, Time now) {
  const bool is_error = failure.kind == FailureKind::server_error || failure.kind == FailureKind::error_in_reply;
  if (target_.pairing == Pairing::none || !is_error || std::exchange(has_blamed_prefill_, true)) return false;
  if (target_.pairing == Pairing::in_turn) part_ = Part::whole;
  Query again = query();
  again.worker = target_.key().worker;
  again.dp_rank = target_.key().dp_rank;
  Choice choice = planner_.route(again, now);
  if (!choice || !choice.source->server) return false;
  adopt(std::move(choice), now);
  return true;
}

bool Dispatch::on_served_by(std::string_view endpoint, Time now) {
  if (endpoint == target_.endpoints.front()) return true;
  note_failure({FailureKind::unavailable, fmt::format("the gateway turned to {} instead", endpoint)}, now);
  record_.failed_attempts.back().retried = true;
  reservation_.cancel();

  const auto view = planner_.fleet().view();
  const FleetPool* pool = view->pool(target_.key().model, target_.key().routing_group);
  for (const FleetSource& source : pool == nullptr ? std::span<const FleetSource>() : pool->sources) {
    if (source.endpoint != endpoint || !takes_headers_of(source, target_)) continue;
    Query there = query();
    there.subset = nullptr;
    there.worker = source.key().worker;
    there.dp_rank = source.key().dp_rank;
    there.options.may_fetch = false;
    Choice choice = planner_.route(there, now);
    if (!choice || !choice.source->server) break;
    adopt(std::move(choice), now);
    return true;
  }
  leave_server();
  target_ = {};
  record_.source.reset();
  record_.decision = {};
  return false;
}

void Dispatch::on_head(int status, bool is_stream) {
  judge_.emplace(status, is_stream);
  record_.streamed = is_stream;
  counter_.reset();
  if (is_stream && planner_.tokenizer().options().is_traced) counter_.emplace();
}

Dispatch::Step Dispatch::on_piece(std::string_view piece, bool last, Time now) {
  judge_->feed(piece, last);
  usage_.feed(piece);
  if (counter_) counter_->feed(piece);
  const std::optional<Failure>& failure = judge_->failure();
  if (!has_output_ && plan_.request().path == responses_path)
    reply_start_ += piece.substr(0, max_reply_start_bytes - reply_start_.size());
  if (!relaying_) {
    if (!judge_->has_begun()) return Step::hold;
    // A whole reply that came in one piece may end with an error after its output, and it too can still be retried.
    if (failure &&
        (continues_search(*failure, now) || may_be_fault_of_prefill(*failure, now) || !fail_over(*failure, now)))
      return Step::move_on;
    relaying_ = true;
    if (!options_.only_prefills) plan_.release_prompt();
  } else if (failure && record_.error.empty()) {
    note_failure(*failure, now);
    give_up(*failure, now);
  }
  if (failure) return Step::relay;

  if (judge_->has_output()) {
    target_.server->last_output.store(now, std::memory_order_relaxed);
    if (!std::exchange(has_output_, true)) on_first_output(now);
  }
  if (last) {
    record_.usage = plan_.usage_applies() ? usage_.usage() : Usage();
    if (record_.usage.prompt_tokens) plan_.compare_length(*record_.usage.prompt_tokens);
    // vLLM leaves cached_tokens out when it is 0, and always unless it is told to report it.
    if (record_.usage.cached_tokens) target_.server->reports_hits = true;
    if (record_.usage.prompt_tokens && !record_.usage.cached_tokens && target_.server->reports_hits)
      record_.usage.cached_tokens = 0;
    Usage usage = record_.usage;
    if (counter_ && !usage.output_tokens) usage.output_tokens = counter_->tokens();
    record_.hit = reservation_.finish(now, usage);
    planner_.health().on_success(target_.server, now);
    if (!options_.only_prefills) planner_.crash_guard().forget(fingerprint_);
  }
  return Step::relay;
}

void Dispatch::on_first_output(Time now) {
  if (judge_->is_stream() || options_.only_prefills) {
    record_.first_output = now - record_.arrived;
    reservation_.prefill_complete(now);
  }
  if (!options_.only_prefills) planner_.response_homes().remember(std::exchange(reply_start_, {}), target_.key());
  if (searching_ && plan_.request().route == Route::stored_response)
    planner_.response_homes().remember_id(plan_.stored_response(), target_.key());
  for (std::size_t i = 0; i < failed_on_.size(); ++i) {
    const FailedAttempt& attempt = record_.failed_attempts[i];
    if (was_delivered(attempt.failure))
      planner_.health().confirm(failed_on_[i].server, attempt.source, attempt.failure, failed_on_[i].sent, now);
  }
}

void Dispatch::on_failure(const Failure& failure, Time now) {
  if (relaying_) {
    if (!record_.error.empty()) return;
    const Failure broken{FailureKind::broken_reply, failure.text};
    note_failure(broken, now);
    return give_up(broken, now);
  }
  const std::optional<std::string> why_not = fail_over(failure, now);
  if (!why_not) return;
  if (failure.kind == FailureKind::router) throw RequestError(503, record_.error);
  if (why_not->empty()) throw RequestError(502, fmt::format("{} (after {} retries)", record_.error, tried_.size()));
  throw RequestError(503, fmt::format("{}; {}", record_.error, *why_not));
}

/// A server that does not know a stored response has not failed.
bool Dispatch::continues_search(const Failure& failure, Time now) {
  if (!searching_ || options_.through_gateway || failure.status != 404 || tried_.size() >= max_servers_searched)
    return false;
  tried_.push_back(target_.server);
  Choice choice = planner_.route(query(), now);
  if (!choice) return false;
  adopt(std::move(choice), now);
  return true;
}

void Dispatch::note_failure(const Failure& failure, Time now) {
  const bool unknown_response = failure.status == 404 && (pinned_ || searching_);
  if (unknown_response) return;
  record_.failed_attempts.push_back({target_.key(), failure});
  failed_on_.push_back({target_.server, sent_, now});
  planner_.health().on_failure(target_.server, failure,
                               ProbeKind::like(plan_.request().path, judge_ && judge_->is_stream()), sent_, now);
}

bool Dispatch::is_worth_retrying(const Failure& failure, Time now) {
  if (failure.kind == FailureKind::router || pinned_ || options_.through_gateway) return false;
  if (failure.kind != FailureKind::rejected) return true;
  // One second opinion is enough to tell a bad request from a bad server. A 404 always gets one, since the planner
  // believed that this server has the model.
  const auto rejections = std::ranges::count(record_.failed_attempts, FailureKind::rejected,
                                             [](const FailedAttempt& attempt) { return attempt.failure.kind; });
  return rejections == 1 && !searching_ &&
         (failure.status == 404 || planner_.health().doubts_rejection(target_.server, now));
}

bool Dispatch::may_retry(bool delivered, Time now) {
  if (record_.failed_attempts.size() > max_servers_tried) return false;
  return !delivered || (retries_ < planner_.options().max_retries && planner_.retry_budget().has_token(now));
}

std::optional<std::string> Dispatch::fail_over(const Failure& failure, Time now) {
  note_failure(failure, now);
  Choice choice;
  if (is_worth_retrying(failure, now) && may_retry(was_delivered(failure), now)) {
    tried_.push_back(target_.server);
    choice = planner_.route(query(), now);
  }
  if (!choice) {
    give_up(failure, now);
    return choice.refusal;
  }
  log::debug("request {} leaves worker {}: {}", plan_.request().id, target_.key().worker, failure.text);
  record_.failed_attempts.back().retried = true;
  if (was_delivered(failure)) {
    ++retries_;
    planner_.retry_budget().spend();
  }
  adopt(std::move(choice), now);
  return std::nullopt;
}

void Dispatch::give_up(const Failure& failure, Time now) {
  record_.error = failure.kind == FailureKind::router
                      ? "the router " + failure.text
                      : fmt::format("worker {} failed: {}", target_.key().worker, failure.text);
  // After some output the worker does hold the prompt, so that stays in the history.
  if (!has_output_) reservation_.cancel();
  reservation_ = {};
  std::vector<CrashGuard::Incident> incidents;
  for (std::size_t i = 0; i < failed_on_.size(); ++i) {
    const Failure& earlier = record_.failed_attempts[i].failure;
    if (may_be_crash(earlier)) incidents.push_back({failed_on_[i].server, failed_on_[i].failed});
    if (retries_ > 0 && earlier.kind == failure.kind) planner_.health().acquit(failed_on_[i].server);
  }
  planner_.crash_guard().remember(fingerprint_, incidents, now);
}

std::string_view Dispatch::why_to_give_up(Time last_heard, Time now) {
  if (now - options_.reply_timeout >= last_heard) return "it sent nothing within --reply-timeout";
  if (relaying_ && now - options_.frozen_timeout < last_heard) return {};
  const auto view = planner_.fleet().view();
  const FleetSource* source = view->find(target_.key());
  if (source == nullptr || source->cache != target_.cache) return {};

  const bool unresponsive = source->health == Health::unresponsive;
  if (!unresponsive && !source->stalled && source->health != Health::asleep) return {};
  const bool frozen = now - options_.frozen_timeout >= std::max(last_heard, source->last_progress());
  const bool hangs = frozen && source->stalled && source->ejected_for;
  if (relaying_)
    return frozen && (unresponsive || hangs) ? "its reply has stalled, and it does not answer its health checks" : "";
  if (!source->unhealthy() && !hangs) return {};

  // A request that has nowhere else to go may as well wait.
  tried_.push_back(target_.server);
  const bool can_move = !pinned_ && may_retry(true, now) && planner_.survey(query(), now).status == 200;
  tried_.pop_back();
  if (!can_move) return {};
  return source->health == Health::asleep ? "it is asleep" : "it does not answer";
}

}  // namespace kvatlas
