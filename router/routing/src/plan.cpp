#include "routing/plan.hpp"

#include <fmt/core.h>
#include <charconv>
#include <utility>

#include "base/request_error.hpp"
#include "eligibility.hpp"
#include "routing/openai/form.hpp"
#include "routing/openai/prompt_text.hpp"
#include "tokens/tokenizing.hpp"

namespace kvatlas {
namespace {

/// Asks about some worker of the query's model, since they all run one engine. False if there is none.
bool engine_has(const Planner& planner, const Query& query, bool EngineDescription::* trait) {
  const auto view = planner.fleet().view();
  const FleetPool* pool = resolve_name(*view, query).pool;
  return pool != nullptr && pool->sources.front().engine->*trait;
}

/// The longest prompt that a worker of the query's model takes; 0 if that is unknown.
std::uint64_t max_model_tokens(const Planner& planner, const Query& query) {
  const auto view = planner.fleet().view();
  const FleetPool* pool = resolve_name(*view, query).pool;
  return pool != nullptr && pool->sources.front().models ? pool->sources.front().models->max_tokens : 0;
}

}  // namespace

Plan::Plan(Planner& planner, const IncomingRequest& request) : planner_(planner), request_(request) {
  request_.routing_group = request.tenant.group_or(request.routing_group);
  read_body();
  if (request.refuses_transfers) refuse_transfers("keeps its tenants' caches apart");
  is_batch_ = prompt_.is_batch;
  if (prompt_.model.empty()) prompt_.model = request.model;
  if (prompt_.cache_salt.empty()) prompt_.cache_salt = request.cache_salt;
  if (!request.tenant.salt.empty()) prompt_.cache_salt = request.tenant.salt;
  if (!routes_on_prompt() || !prompt_.given.tokens.empty() || !planner.tokenizer().options().enabled) end_tokenizing();
}

Plan::Plan(Plan&&) noexcept = default;
Plan::~Plan() = default;

void Plan::refuse_transfers(std::string_view because) const {
  if (!asks_for_transfer()) return;
  const std::string_view name = prompt_.transfer_field.empty() ? request_.transfer_header : prompt_.transfer_field;
  throw RequestError(400, fmt::format("{:.64} is not allowed, because this proxy {}; leave it out", name, because));
}

bool Plan::suits(Pairing pairing) const {
  if (pairing != Pairing::in_turn) return routes_on_prompt();
  // A reply has room for one handoff, and only the decode worker has a stored response. The route for token ids keeps
  // its limit on the output elsewhere.
  return usage_applies() && !prompt_.has_several_outputs && stored_response().empty() &&
         request_.route != Route::generate;
}

void Plan::end_tokenizing() {
  wants_tokens_ = false;
  if (tokenizing_) {
    Tokenizing::Outcome& outcome = tokenizing_->outcome();
    prompt_.given = std::move(outcome.whole);
    hashed_ = std::move(outcome.hashed);
    check_ = std::move(outcome.check);
    length_check_ = std::move(outcome.length_check);
    tokenizing_.reset();
  }
  prompt_.conversation.messages = std::vector<Message>();
  if (!routes_on_prompt() || hashed_) return;
  TokenList& tokens = prompt_.given.tokens;
  if (tokens.empty()) {
    const bool drops_billing_header =
        request_.route == Route::messages && engine_has(planner_, query(), &EngineDescription::drops_billing_header);
    text_ = read_prompt_text(request_.body, request_.route, drops_billing_header);
  }
  truncate();
  // The reader made room for one-digit ids, and the tokens are kept all through the prefill.
  if (tokens.size() < tokens.capacity() / 2) tokens.shrink_to_fit();
}

/// Does what vLLM does for `truncate_prompt_tokens`. A limit of -1 stands for all the room that the reply leaves.
void Plan::truncate() {
  const std::string_view number = prompt_.value_of("truncate_prompt_tokens");
  if (number.empty() || !engine_has(planner_, query(), &EngineDescription::truncates_prompts)) return;
  std::int64_t limit = 0;
  std::from_chars(number.data(), number.data() + number.size(), limit);
  if (limit == -1) limit = static_cast<std::int64_t>(max_model_tokens(planner_, query())) - prompt_.max_output_tokens;
  TokenList& tokens = prompt_.given.tokens;
  if (limit <= 0 || limit >= std::ssize(tokens)) return;
  if (prompt_.value_of("truncation_side") != R"("right")") tokens.erase(tokens.begin(), tokens.end() - limit);
  tokens.resize(static_cast<std::size_t>(limit));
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

  prompt_ = read_inference_request(body, request_.route);
  // curl labels JSON as a URL-encoded form by default, and a string in it may happen to hold that form's fields.
  if (form == FormKind::url_encoded) {
    const InferenceRequest other = read_inference_form(type, body);
    if (!other.model.empty() || !other.cache_salt.empty() || !other.transfer_field.empty()) {
      throw RequestError(400, "the body reads both as JSON and as a form; send it as application/json");
    }
  }
  if (!salt.empty()) salted_body_ = with_cache_salt(body, prompt_, salt);
}

std::optional<TokenizeCall> Plan::next_tokenize_call(Time now) {
  if (!wants_tokens_) return std::nullopt;
  if (!tokenizing_) tokenizing_ = std::make_unique<Tokenizing>(planner_, prompt_, query(), now);
  std::optional<TokenizeCall> call = tokenizing_->next_call(now);
  if (!call) end_tokenizing();
  return call;
}

void Plan::take_tokenize_reply(const TokenizeReply& reply, Time now) { tokenizing_->take_reply(reply, now); }

void Plan::compare_length(std::uint64_t prompt_tokens) const { length_check_.compare(prompt_tokens); }

Query Plan::query() const {
  Query query{.model = prompt_.model,
              .routing_group = request_.routing_group,
              .lora_name = request_.lora_name,
              .cache_salt = prompt_.cache_salt,
              .own_group_only = request_.tenant.own_group_only};
  if (routes_on_prompt()) {
    query.tokens = prompt_.given.tokens;
    query.images = prompt_.given.images;
    query.text = text_;
    query.max_output_tokens = prompt_.max_output_tokens;
  }
  if (hashed_) {
    query.prompt = &hashed_->prompt;
    query.length = hashed_->prompt.length;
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
  hashed_.reset();
}

}  // namespace kvatlas
