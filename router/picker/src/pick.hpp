// The life of a request that a gateway sends on: choose a worker, name it, hand the body back, and follow the reply.
//
// The reply passes through here because the router learns from it. Its first output ends the prefill, its end frees the
// worker, its usage gives the real hit, and its errors count towards an ejection.
#pragma once

#include "front/routed_request.hpp"
#include "gateway_exchange.hpp"

namespace kvatlas::picker {

class Pick : RoutedRequest {
 public:
  /// The exchange has its whole request.
  Pick(FrontEnd& front, GatewayExchange& exchange, bool scores_are_secret)
      : RoutedRequest(front, exchange), gateway_(exchange), scores_are_secret_(scores_are_secret) {}

  /// Returns whether the gateway has had an answer, be it a worker or a refusal.
  http::Task<bool> run();

 private:
  Route route() const;
  wire::ProcessingResponse name_worker() const;
  http::Task<> follow_reply();

  // These run on the thread of the completion queue.
  void pass_on(wire::ProcessingRequest& message);
  void on_reply_head(const wire::ProcessingRequest& message, wire::HeaderMutation& changes);
  void on_reply_piece(std::string_view piece, bool last);

  GatewayExchange& gateway_;
  const bool scores_are_secret_;
  /// False until the reply's head has come, and for good if it comes from a server that the router does not know.
  bool is_judged_ = false;
  bool has_begun_ = false;
  bool has_ended_ = false;
};

}  // namespace kvatlas::picker
