// Takes one request from its OpenAI body to a query for the planner. Every front end uses it in the same way:
//
//   Plan plan(planner, request);
//   while (const auto call = plan.next_tokenize_call(now())) plan.take_tokenize_reply(send(*call), now());
//   Choice choice = planner.select(plan.query(), now());  // or a Dispatch, to send the request on
//   if (const auto check = plan.take_check()) check->take_reply(send(check->call()), now());  // at leisure
//
// It does no I/O and reads no clock. One thread uses it at a time.
#pragma once

#include "indexer/query/query.hpp"
#include "routing/openai/inference_request.hpp"
#include "routing/openai/routes.hpp"
#include "routing/planner.hpp"
#include "routing/tokens/token_check.hpp"

namespace kvatlas {

/// What a front end knows about a request. The views must last as long as the plan.
struct IncomingRequest {
  Route route = Route::chat;
  std::string_view path;
  std::string_view content_type;
  /// Followed by `json_padding` readable bytes.
  std::string_view body;
  std::string_view id;

  api::Tenant tenant;
  /// Whether to refuse a body that asks for a KV transfer, with which one tenant could read or replace another's KV.
  bool refuses_transfers = false;
  /// The name of a header that asks for such a transfer; empty if there is none.
  std::string_view transfer_header;

  /// These apply where neither the tenant nor the body names one.
  std::string_view routing_group = "default";
  std::string_view model;
  std::string_view cache_salt;
  std::string_view lora_name;
};

class Tokenizing;

class Plan {
 public:
  /// Reads the body. Throws RequestError if it is malformed.
  Plan(Planner& planner, const IncomingRequest& request);
  /// It must not be moved while it is tokenizing.
  Plan(Plan&&) noexcept;
  ~Plan();

  /// Nothing once the plan has its tokens or must do without them.
  std::optional<TokenizeCall> next_tokenize_call(Time now);
  /// False once next_tokenize_call() is certain to return nothing.
  bool may_tokenize() const { return wants_tokens_; }
  void take_tokenize_reply(const TokenizeReply& reply, Time now);
  /// Not null if the tokens were worked out from an earlier turn's, and are among those to be checked.
  std::unique_ptr<TokenCheck> take_check() { return std::move(check_); }
  /// Call it with the length that the engine's reply reports for the prompt.
  void compare_length(std::uint64_t prompt_tokens) const;

  /// It refers to the plan.
  Query query() const;

  const IncomingRequest& request() const { return request_; }
  /// The id of the stored response that the request is about; empty if there is none.
  std::string_view stored_response() const;
  /// Whether the reply's usage describes the prompt that was routed. That of a batch is the sum over its prompts.
  bool usage_applies() const { return routes_on_prompt() && !is_batch_; }

  /// Whether a prefill worker can compute its prompt for a decode worker in this way.
  bool suits(Pairing pairing) const;
  bool asks_for_transfer() const { return !prompt_.transfer_field.empty() || !request_.transfer_header.empty(); }
  /// Throws RequestError if the client itself asks for a KV transfer. `because` ends the sentence "this proxy ...".
  void refuse_transfers(std::string_view because) const;
  /// The client's body, with the tenant's salt if there is one.
  std::string_view body_for_worker() const { return salted_body_.empty() ? request_.body : salted_body_; }
  /// Frees the prompt, once the request cannot be retried any more. Thousands of streams may be open at once.
  void release_prompt();

 private:
  bool routes_on_prompt() const { return is_routed_by_prompt(request_.route); }
  void read_body();
  void end_tokenizing();
  void truncate();

  Planner& planner_;
  IncomingRequest request_;
  InferenceRequest prompt_;
  bool is_batch_ = false;
  std::string salted_body_;

  bool wants_tokens_ = true;
  std::unique_ptr<Tokenizing> tokenizing_;
  std::unique_ptr<TokenCheck> check_;
  LengthCheck length_check_;

  // The prompt ends up in one of these, or as tokens in `prompt_`.
  std::unique_ptr<HashedPrompt> hashed_;
  std::string text_;
};

}  // namespace kvatlas
