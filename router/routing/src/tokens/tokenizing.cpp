#include "tokenizing.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <utility>

#include "eligibility.hpp"
#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

constexpr int max_render_servers = 2;

/// Whether a reply without tokens means that the server has no such route, whatever the request. vLLM answers 403 if
/// its render routes are off, but so may a gateway for one client's key, and vLLM answers 404 for an unknown adapter.
bool says_route_is_missing(const TokenizeReply& reply, bool uses_client_key) {
  const auto mentions = [&](std::string_view words) { return reply.body.find(words) != std::string_view::npos; };
  if (reply.status == 403) return !uses_client_key || mentions("scale-out");
  if (reply.status == 404) return !mentions("does not exist");
  return reply.status == 200 || reply.status == 405 || reply.status == 501;
}

std::string describe_failure(const TokenizeReply& reply) {
  if (reply.status == 0) return std::string(reply.failure);
  if (reply.status == 200) return "its reply has no array `tokens`";
  return fmt::format("status {}{}", reply.status, reply.status == 401 ? "; check --engine-api-key-file" : "");
}

}  // namespace

Tokenizing::Tokenizing(Planner& planner, const InferenceRequest& request, Query query, Time now)
    : tokenizer_(planner.tokenizer()), memo_(planner.memo()), request_(request) {
  const bool has_prompt = request.has_conversation() || (!request.text_prompt.empty() && !needs_render());
  // A render route knows nothing of stored responses.
  if (!has_prompt || !request.previous_response_id.empty()) {
    refuse();
    return;
  }
  query.needs_url = tokenizer_.options().url.empty();
  query.max_output_tokens = 0;
  Choice survey = planner.survey(query, now);
  for (std::size_t i = 0; i < survey.candidates.size(); ++i) {
    if (survey.candidates[i].eligible) workers_.push_back(&survey.pool->sources[i]);
  }
  is_done_ = workers_.empty();
  if (is_done_) return;
  view_ = std::move(survey.view);
  hashing_ = {workers_.front()->key().model, block_forms(*survey.pool->index),
              hash_seed(resolve_name(*view_, query).adapter, query.cache_salt), tokenizer_.options().is_traced,
              survey.pool->index->block_sizes().empty()};
  scope_ = hash_bytes(query.routing_group);
  if (needs_render() || prefers_render()) renders_left_ = max_render_servers;
}

bool Tokenizing::needs_render() const {
  return request_.route == Route::messages || request_.route == Route::responses || request_.conversation.has_media;
}

bool Tokenizing::prefers_render() const {
  const std::string_view tool_choice = request_.value_of("tool_choice");
  const bool limits_tools =
      (!tool_choice.empty() && tool_choice != R"("auto")") || request_.value_of("parallel_tool_calls") == "false";
  const EngineDescription& engine = *workers_.front()->engine;
  return engine.only_renders || (limits_tools && !request_.value_of("tools").empty() && engine.tokenize_reads_less);
}

/// Until the first events reveal the block size, the selector needs all of a prompt's tokens to hash them again.
bool Tokenizing::awaits_block_size() const {
  const auto has_events = [](const FleetSource* worker) { return worker->cache->feed() != FeedKind::none; };
  return hashing_.block_size_is_guess && std::ranges::any_of(workers_, has_events);
}

void Tokenizing::refuse() {
  is_done_ = true;
  tokenizer_.record_untokenizable();
}

void Tokenizing::choose_server(Time now) {
  chat_.reset();
  std::string_view path = render_path(request_.route);
  if (renders_left_ == 0 || path.empty() || !tokenizer_.may_render(workers_, path, now)) path = {};
  if (path.empty() && needs_render()) return refuse();
  server_ = tokenizer_.pick(hashing_.model, workers_, path, failed_, now);
  if (!server_) {
    is_done_ = true;
    if (failed_ != nullptr) tokenizer_.record_fallback(hashing_.model, now);
    return;
  }
  form_ = {.is_for_render = !path.empty(),
           .repeats_reasoning = path.empty() && server_->engine->tokenize_reads_less,
           .declines_tensors = !path.empty() && !server_->engine->only_renders};

  if (!IncrementalChat::applies_to(request_) || awaits_block_size()) return;
  trust_ = memo_.trust_of(hashing_.model);
  if (const std::optional<MemoEpoch> epoch = trust_->epoch(now)) {
    epoch_ = *epoch;
    chat_.emplace(memo_, *trust_, epoch_, request_, form_, hashing_, scope_);
  }
}

TokenizeCall Tokenizing::call_with(std::string body) const {
  const Duration timeout = tokenizer_.options().timeout * static_cast<int>(1 + (body.size() >> 20));
  return {*server_, std::move(body), timeout, request_.conversation.has_media};
}

std::optional<TokenizeCall> Tokenizing::next_call(Time now) {
  if (!is_done_ && !server_) choose_server(now);
  if (!is_done_ && chat_ && chat_->is_done()) finish_chat();
  if (is_done_) return std::nullopt;
  tokenizer_.record_call();
  return call_with(chat_ ? chat_->next_body() : tokenize_body(request_, form_));
}

void Tokenizing::take_reply(const TokenizeReply& reply, Time now) {
  std::optional<EngineTokens> tokens = reply.status == 200 ? read_engine_tokens(reply.body) : std::nullopt;
  if (!tokens) return take_failure(reply, now);
  tokenizer_.record_success(hashing_.model, *server_, tokens->tokens.size());
  if (chat_) return chat_->take(std::move(*tokens));
  outcome_.whole = std::move(*tokens);
  is_done_ = true;
}

void Tokenizing::take_failure(const TokenizeReply& reply, Time now) {
  const int status = reply.status;
  // A template may also crash on a short chat.
  const bool objects_to_body = status == 400 || status == 413 || status == 422;
  if (chat_ && !chat_->asks_for_whole() && (objects_to_body || status == 500)) return chat_->take_refusal();

  const Tokenizer::Place server = *std::exchange(server_, std::nullopt);
  const bool may_lack_route = form_.is_for_render || (server.engine->only_renders && tokenizer_.options().url.empty());
  if (may_lack_route && says_route_is_missing(reply, tokenizer_.options().uses_client_key)) {
    form_.is_for_render ? static_cast<void>(--renders_left_) : refuse();
    return tokenizer_.record_missing_route(hashing_.model, server, now);
  }
  // What a client can bring about must not open a breaker, or one client could turn tokenizing off for all. That
  // includes any failure to fetch or decode its images.
  const bool wrong_key = tokenizer_.options().uses_client_key && (status == 401 || status == 403);
  if (objects_to_body || wrong_key || request_.conversation.has_media) {
    renders_left_ = 0;
    if (!form_.is_for_render) refuse();
    return;
  }

  tokenizer_.record_failure(server, describe_failure(reply), now);
  is_done_ = std::exchange(failed_, server.url) != nullptr || reply.timed_out;
  if (is_done_) tokenizer_.record_fallback(hashing_.model, now);
}

void Tokenizing::finish_chat() {
  is_done_ = true;
  IncrementalChat::Outcome& chat = chat_->outcome();
  if (chat.hashed.tokens.empty()) return;
  tokenizer_.record_remembered(chat.known_tokens);
  outcome_.length_check = {trust_, chat.remembered, chat.hashed.prompt.length, chat.edit.has_value()};
  outcome_.hashed = std::make_unique<HashedPrompt>(std::move(chat.hashed));
  if (!chat.needs_check) return;
  TokenCheck::Subject subject{chat.remembered, hashing_, trust_, epoch_, *chat.edit, view_};
  auto check = std::make_unique<TokenCheck>(tokenizer_, call_with(tokenize_body(request_, form_)), std::move(subject));
  if (check->is_admitted()) outcome_.check = std::move(check);
}

}  // namespace kvatlas
