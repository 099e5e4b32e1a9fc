#include "routing/plan.hpp"

#include <fmt/core.h>
#include <utility>

#include "base/request_error.hpp"
#include "routing/openai/form.hpp"

namespace kvatlas {

Plan::Plan(Planner& planner, const IncomingRequest& request) : planner_(planner), request_(request) {
  request_.routing_group = request.tenant.group_or(request.routing_group);
  read_body();
  if (request.refuses_transfers && !prompt_.transfer_field.empty()) {
    throw RequestError(
        400, fmt::format("{:.64} is not allowed, because this proxy keeps its tenants' caches apart; leave it out",
                         prompt_.transfer_field));
  }
  is_batch_ = prompt_.is_batch;
  if (prompt_.model.empty()) prompt_.model = request.model;
  if (prompt_.cache_salt.empty()) prompt_.cache_salt = request.cache_salt;
  if (!request.tenant.salt.empty()) prompt_.cache_salt = request.tenant.salt;
  // /tokenize knows only the chat API's form of messages.
  if (request.route == Route::conversation) prompt_.has_messages = false;
  if (!routes_on_prompt() || !prompt_.tokens.empty() || !planner.tokenizer().options().enabled) end_tokenizing();
}

void Plan::end_tokenizing() {
  calls_left_ = 0;
  if (routes_on_prompt() && prompt_.tokens.empty()) text_ = read_prompt_text(request_.body);
  // The reader made room for one-digit ids, and the tokens are kept all through the prefill.
  if (prompt_.tokens.size() < prompt_.tokens.capacity() / 2) prompt_.tokens.shrink_to_fit();
}

/// Whether an engine reads a body as JSON depends on its route and its version. So a body that could be JSON is read as
/// JSON whatever its label, and a tenant cannot shed its salt by mislabelling it.
void Plan::read_body() {
  const std::string_view body = request_.body;
  const std::string_view type = request_.content_type;
  const std::string_view salt = request_.tenant.salt;
  const FormKind form = routes_on_prompt() ? FormKind::none : form_kind(type);
  if (!routes_on_prompt() && !starts_like_json(body)) {
    if (body.empty()) return;
    if (form != FormKind::none) {
      prompt_ = read_inference_form(type, body);
      if (salt.empty() || prompt_.cache_salt.empty()) return;
      throw RequestError(400, "a form cannot set cache_salt, because this proxy keeps its tenants' caches apart");
    }
    if (salt.empty() && type.find("json") == std::string_view::npos) return;
  }

  prompt_ = read_inference_request(body);
  // curl labels JSON as a URL-encoded form by default, and a string in it may happen to hold that form's fields.
  if (form == FormKind::url_encoded) {
    const InferenceRequest other = read_inference_form(type, body);
    if (!other.model.empty() || !other.cache_salt.empty() || !other.transfer_field.empty()) {
      throw RequestError(400, "the body reads both as JSON and as a form; send it as application/json");
    }
  }
  if (!salt.empty()) salted_body_ = with_cache_salt(body, prompt_, salt);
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
  if (calls_left_ == 0) return std::nullopt;
  std::optional<Tokenizer::Place> server;
  if (asked_.url != nullptr || find_tokenizers(now)) {
    const std::string& model = tokenizers_.front()->key().model;
    server = tokenizer.pick(model, tokenizers_, asked_.url, now);
    if (!server && asked_.url != nullptr) tokenizer.record_fallback(model, now);
  }
  if (!server) {
    end_tokenizing();
    return std::nullopt;
  }
  --calls_left_;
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
    end_tokenizing();
    return tokenizer.record_untokenizable();
  }

  const std::string& model = tokenizers_.front()->key().model;
  std::string error(reply.failure);
  if (status == 200) {
    try {
      prompt_.tokens = read_tokenize_reply(reply.body);
      end_tokenizing();
      return tokenizer.record_success(model, asked_);
    } catch (const std::runtime_error& malformed) {
      error = malformed.what();
    }
  } else if (status != 0) {
    error = fmt::format("status {}{}", status, status == 401 ? "; check --engine-api-key-file" : "");
  }
  tokenizer.record_failure(asked_, error, now);
  if (calls_left_ > 0 && !reply.timed_out) return;
  end_tokenizing();
  tokenizer.record_fallback(model, now);
}

Query Plan::query() const {
  Query query{.model = prompt_.model,
              .routing_group = request_.routing_group,
              .lora_name = request_.lora_name,
              .cache_salt = prompt_.cache_salt,
              .own_group_only = request_.tenant.own_group_only};
  if (routes_on_prompt()) {
    query.tokens = prompt_.tokens;
    query.text = text_;
    query.max_output_tokens = prompt_.max_output_tokens;
  }
  query.lora_path = prompt_.lora_path;
  query.options.request_id = request_.id;
  return query;
}

std::string_view Plan::stored_response() const {
  return request_.route == Route::stored_response ? response_id(request_.path) : prompt_.previous_response_id;
}

void Plan::release_prompt() {
  const InferenceRequest freed = std::exchange(prompt_, {});
  std::string().swap(text_);
  std::string().swap(salted_body_);
  std::vector<const FleetSource*>().swap(tokenizers_);
  view_.reset();
}

}  // namespace kvatlas
