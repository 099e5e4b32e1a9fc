#include "routing/plan.hpp"

#include <fmt/core.h>
#include <utility>

namespace kvatlas {

Plan::Plan(Planner& planner, const IncomingRequest& request) : planner_(planner), request_(request) {
  const std::string_view body = request.body;
  // A tenant must not shed its salt by mislabelling its body.
  const bool may_be_json =
      !request.trusted_salt.empty() || body.starts_with('{') || request.content_type.find("json") != std::string::npos;
  if (!routes_on_prompt() && request.content_type.starts_with("multipart/")) {
    prompt_.model = form_model(body);
  } else if (routes_on_prompt() || (may_be_json && !body.empty())) {
    prompt_ = read_inference_request(body);
    is_json_ = true;
  }
  is_batch_ = prompt_.is_batch;
  if (prompt_.model.empty()) prompt_.model = request.model;
  if (prompt_.cache_salt.empty()) prompt_.cache_salt = request.cache_salt;
  if (!request.trusted_salt.empty()) prompt_.cache_salt = request.trusted_salt;
  // /tokenize knows only the chat API's form of messages.
  if (request.route == Route::conversation) prompt_.has_messages = false;
  if (!routes_on_prompt() || !prompt_.tokens.empty() || !planner.tokenizer().options().enabled) calls_left_ = 0;
}

bool Plan::find_tokenizers(Time now) {
  if (!prompt_.tokenizable()) {
    planner_.tokenizer().record_untokenizable();
    return false;
  }
  Choice survey = planner_.survey({.model = prompt_.model,
                                   .routing_group = request_.routing_group,
                                   .lora_name = request_.lora_name,
                                   .needs_url = planner_.tokenizer().options().url.empty()},
                                  now);
  for (std::size_t i = 0; i < survey.candidates.size(); ++i) {
    if (survey.candidates[i].eligible) tokenizers_.push_back(&survey.pool->sources[i]);
  }
  view_ = std::move(survey.view);
  return !tokenizers_.empty();
}

std::optional<TokenizeCall> Plan::next_tokenize_call(Time now) {
  Tokenizer& tokenizer = planner_.tokenizer();
  const int calls_left = std::exchange(calls_left_, 0);
  if (calls_left == 0 || (asked_.url == nullptr && !find_tokenizers(now))) return std::nullopt;

  const std::string& model = tokenizers_.front()->key().model;
  const auto server = tokenizer.pick(model, tokenizers_, asked_.url, now);
  if (!server) {
    if (asked_.url != nullptr) tokenizer.record_fallback(model, now);
    return std::nullopt;
  }
  calls_left_ = calls_left - 1;
  asked_ = *server;
  TokenizeCall call{asked_, prompt_.tokenize_body()};
  call.timeout = tokenizer.options().timeout * static_cast<int>(1 + (call.body.size() >> 20));
  return call;
}

void Plan::take_tokenize_reply(const TokenizeReply& reply, Time now) {
  Tokenizer& tokenizer = planner_.tokenizer();
  const int status = reply.status;
  // A client's own mistake must not open a breaker, or one client could turn tokenizing off for all.
  const bool wrong_key = tokenizer.options().uses_client_key && (status == 401 || status == 403);
  if (status == 400 || status == 413 || status == 422 || wrong_key) {
    calls_left_ = 0;
    return tokenizer.record_untokenizable();
  }

  const std::string& model = tokenizers_.front()->key().model;
  std::string error(reply.failure);
  if (status == 200) {
    try {
      prompt_.tokens = read_tokenize_reply(reply.body);
      if (!prompt_.tokens.empty()) std::string().swap(prompt_.text);
      calls_left_ = 0;
      return tokenizer.record_success(model, asked_);
    } catch (const std::runtime_error& malformed) {
      error = malformed.what();
    }
  } else if (status != 0) {
    error = fmt::format("status {}{}", status, status == 401 ? "; check --engine-api-key-file" : "");
  }
  tokenizer.record_failure(asked_, error, now);
  if (reply.timed_out) calls_left_ = 0;
  if (calls_left_ == 0) tokenizer.record_fallback(model, now);
}

Query Plan::query() const {
  Query query{.model = prompt_.model,
              .routing_group = request_.routing_group,
              .lora_name = request_.lora_name,
              .cache_salt = prompt_.cache_salt};
  if (routes_on_prompt()) {
    query.tokens = prompt_.tokens;
    query.text = prompt_.text;
  }
  query.options.request_id = request_.id;
  return query;
}

std::string_view Plan::stored_response() const {
  return request_.route == Route::stored_response ? response_id(request_.path) : prompt_.previous_response_id;
}

std::string_view Plan::body_for_worker() {
  if (!is_json_ || request_.trusted_salt.empty()) return request_.body;
  if (salted_body_.empty()) salted_body_ = with_cache_salt(request_.body, prompt_, request_.trusted_salt);
  return salted_body_;
}

void Plan::release_prompt() {
  const InferenceRequest freed = std::exchange(prompt_, {});
  std::string().swap(salted_body_);
  std::vector<const FleetSource*>().swap(tokenizers_);
  view_.reset();
}

}  // namespace kvatlas
