// Takes one request from its OpenAI body to a query for the planner. Every front end uses it in the same way:
//
//   Plan plan(planner, request);
//   while (const auto call = plan.next_tokenize_call(now())) plan.take_tokenize_reply(send(*call), now());
//   Choice choice = planner.select(plan.query(), now());  // or a Dispatch, to send the request on
//
// It does no I/O and reads no clock. One thread uses it at a time.
#pragma once

#include "indexer/query/query.hpp"
#include "routing/openai/inference_request.hpp"
#include "routing/openai/routes.hpp"
#include "routing/planner.hpp"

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

  /// These apply where neither the tenant nor the body names one.
  std::string_view routing_group = "default";
  std::string_view model;
  std::string_view cache_salt;
  std::string_view lora_name;
};

/// A POST that the front end is to make.
struct TokenizeCall {
  Tokenizer::Place server;
  std::string body;
  Duration timeout{};
};

struct TokenizeReply {
  /// 0 if there was no reply, and then `failure` says why.
  int status = 0;
  /// Followed by `json_padding` readable bytes.
  std::string_view body;
  std::string_view failure;
  bool timed_out = false;
};

class Plan {
 public:
  /// Reads the body. Throws RequestError if it is malformed.
  Plan(Planner& planner, const IncomingRequest& request);

  /// Nothing once the plan has its tokens or must do without them. A second server is asked if the first fails quickly.
  std::optional<TokenizeCall> next_tokenize_call(Time now);
  /// False once next_tokenize_call() is certain to return nothing.
  bool may_tokenize() const { return calls_left_ > 0; }
  void take_tokenize_reply(const TokenizeReply& reply, Time now);

  /// It refers to the plan.
  Query query() const;

  const IncomingRequest& request() const { return request_; }
  /// The id of the stored response that the request is about; empty if there is none.
  std::string_view stored_response() const;
  /// Whether the reply's usage describes the prompt that was routed. That of a batch is the sum over its prompts.
  bool usage_applies() const { return routes_on_prompt() && !is_batch_; }

  /// The client's body, with the tenant's salt if there is one.
  std::string_view body_for_worker() const { return salted_body_.empty() ? request_.body : salted_body_; }
  /// Frees the prompt, once the request cannot be retried any more. Thousands of streams may be open at once.
  void release_prompt();

 private:
  bool routes_on_prompt() const { return request_.route != Route::other && request_.route != Route::stored_response; }
  void read_body();
  bool find_tokenizers(Time now);
  void end_tokenizing();

  Planner& planner_;
  IncomingRequest request_;
  InferenceRequest prompt_;
  /// Stands in for the tokens if there are none.
  std::string text_;
  bool is_batch_ = false;
  std::string salted_body_;

  // Tokenizing.
  int calls_left_ = 2;
  std::shared_ptr<const FleetView> view_;
  std::vector<const FleetSource*> tokenizers_;
  Tokenizer::Place asked_;
};

}  // namespace kvatlas
