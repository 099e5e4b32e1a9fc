// Gets one request's tokens from the engines: it chooses the route and the server, and deals with their failures.
//
// /tokenize serves for text and for most chats. A render route is needed for images and for the messages and responses
// APIs, and is preferred for what /tokenize would ignore. If a server fails quickly, one more is asked.
//
// It does no I/O. One thread uses it at a time.
#pragma once

#include "incremental_chat.hpp"
#include "routing/planner.hpp"
#include "routing/tokens/token_check.hpp"

namespace kvatlas {

class Tokenizing {
 public:
  /// If it has neither `whole` tokens nor a `hashed` prompt, the request goes without tokens.
  struct Outcome {
    EngineTokens whole;
    std::unique_ptr<HashedPrompt> hashed;
    std::unique_ptr<TokenCheck> check;
    LengthCheck length_check;
  };

  /// The request must outlive it. `query` says whose request it is, and for which model.
  Tokenizing(Planner& planner, const InferenceRequest& request, Query query, Time now);

  /// Nothing once there is an outcome.
  std::optional<TokenizeCall> next_call(Time now);
  void take_reply(const TokenizeReply& reply, Time now);
  Outcome& outcome() { return outcome_; }

 private:
  bool needs_render() const;
  bool prefers_render() const;
  bool awaits_block_size() const;
  void choose_server(Time now);
  TokenizeCall call_with(std::string body) const;
  void take_failure(const TokenizeReply& reply, Time now);
  void finish_chat();
  void refuse();

  Tokenizer& tokenizer_;
  TokenMemo& memo_;
  const InferenceRequest& request_;
  std::shared_ptr<const FleetView> view_;
  std::vector<const FleetSource*> workers_;
  Hashing hashing_;
  std::uint64_t scope_ = 0;

  /// How many more servers may be asked at a render route.
  int renders_left_ = 0;
  /// Nothing until the next one is chosen.
  std::optional<Tokenizer::Place> server_;
  const Url* failed_ = nullptr;
  BodyForm form_;

  // These are set while the memo is in use.
  std::shared_ptr<EditTrust> trust_;
  MemoEpoch epoch_{};
  std::optional<IncrementalChat> chat_;

  bool is_done_ = false;
  Outcome outcome_;
};

}  // namespace kvatlas
