// The calls that a front end makes for tokens, and the two ways in which a prompt that was worked out from an earlier
// one is checked. Neither holds its request up.
#pragma once

#include "routing/tokenizer.hpp"
#include "routing/tokens/edit_trust.hpp"
#include "routing/tokens/remembered_prompt.hpp"

namespace kvatlas {

/// A POST that the front end is to make.
struct TokenizeCall {
  Tokenizer::Place server;
  std::string body;
  Duration timeout{};
  /// The engine may fetch URLs that the client has named.
  bool has_media = false;
};

struct TokenizeReply {
  /// 0 if there was no reply, and then `failure` says why.
  int status = 0;
  /// Followed by `json_padding` readable bytes.
  std::string_view body;
  std::string_view failure;
  bool timed_out = false;
};

/// Has the engine tokenize the whole prompt, and compares. It may outlive its request, but not the planner. Destroying
/// it without a reply skips the check.
class TokenCheck {
 public:
  struct Subject {
    std::shared_ptr<const RememberedPrompt> prompt;
    Hashing hashing;
    std::shared_ptr<EditTrust> trust;
    MemoEpoch epoch{};
    EditKind kind;
    /// Keeps the call's server valid.
    std::shared_ptr<const FleetView> view;
  };

  TokenCheck(Tokenizer& tokenizer, TokenizeCall call, Subject subject);
  ~TokenCheck();
  TokenCheck(const TokenCheck&) = delete;
  TokenCheck& operator=(const TokenCheck&) = delete;

  /// False if too many checks are under way. It must then be dropped.
  bool is_admitted() const { return is_admitted_; }
  const TokenizeCall& call() const { return call_; }
  void take_reply(const TokenizeReply& reply, Time now);

 private:
  Tokenizer& tokenizer_;
  const TokenizeCall call_;
  const Subject subject_;
  const bool is_admitted_;
  bool is_judged_ = false;
};

/// Compares a prompt's length with the one in the engine's reply, which costs nothing. A difference proves nothing,
/// since not every engine counts as it tokenizes, but it has the chat's next turn checked.
struct LengthCheck {
  void compare(std::uint64_t prompt_tokens) const;

  /// Null if there is nothing to compare.
  std::shared_ptr<EditTrust> trust;
  std::weak_ptr<const RememberedPrompt> prompt;
  std::uint32_t length = 0;
  bool is_edit = false;
};

}  // namespace kvatlas
