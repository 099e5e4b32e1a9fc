// Works out one chat's prompt from a remembered one, and asks the engine only about the messages that are new.
//
//   while (!chat.is_done()) chat.take(ask_engine(chat.next_body()));
//
// 1. It finds a base in the memo: an earlier request with which this one starts, or else the chat's opening.
// 2. It has the engine tokenize a short chat that stands in for the base, with the new messages. The tokens of the
// short
//    chat alone are usually in the memo too.
// 3. The difference between those two is an edit. It fits if the base ends as the short chat does, in the tokens that
//    the edit removes and in the template's own ending. A template that rewrites earlier turns fails this test.
// 4. If the edit does not fit, an earlier base is tried, and at last the whole prompt is asked for.
//
// It does no I/O. One thread uses it at a time.
#pragma once

#include "routing/tokens/memo.hpp"
#include "short_chat.hpp"

namespace kvatlas {

class IncrementalChat {
 public:
  /// Whether the request is a chat that is worth remembering, and whose tokens follow from its messages in order.
  static bool applies_to(const InferenceRequest& request);

  /// What it has come to.
  struct Outcome {
    HashedPrompt hashed;
    /// Null if the prompt is too long to remember.
    std::shared_ptr<const RememberedPrompt> remembered;
    /// Nothing if the prompt was tokenized whole.
    std::optional<EditKind> edit;
    /// How many of its tokens came from the memo.
    std::size_t known_tokens = 0;
    bool needs_check = false;
  };

  /// `scope` is a hash of whatever else keeps requests apart. The references must outlive it.
  IncrementalChat(TokenMemo& memo, EditTrust& trust, MemoEpoch epoch, const InferenceRequest& request, BodyForm form,
                  const Hashing& hashing, std::uint64_t scope);

  bool is_done() const { return outcome_.has_value(); }
  Outcome& outcome() { return *outcome_; }

  std::string next_body() const;
  /// Whether next_body() asks for the client's own prompt. An engine's objection to any other is no fault of either.
  bool asks_for_whole() const { return step_ == Step::whole; }
  void take(EngineTokens answer);
  /// The engine would not tokenize a body that did not ask for the whole prompt.
  void take_refusal();

 private:
  enum class Step : std::uint8_t { opening, short_chat, reworded, new_messages, short_chat_again, whole };

  struct Base {
    /// How many of the request's messages it covers.
    std::size_t messages = 0;
    EditKind::Base kind{};
    /// Null for an opening that has yet to be tokenized.
    std::shared_ptr<const RememberedPrompt> prompt;
  };

  void enter(MemoEpoch epoch);
  void find_bases();
  void add_opening();
  void try_next_base();
  void find_short_chat();
  std::uint64_t short_chat_key() const;
  bool try_edit(EngineTokens with_new_messages);
  bool finish_with(const Edit& edit);
  void finish_with_whole(EngineTokens whole);

  TokenMemo& memo_;
  EditTrust& trust_;
  const InferenceRequest& request_;
  const std::span<const Message> messages_;
  const BodyForm form_;
  const Hashing& hashing_;
  const std::uint64_t arguments_;
  MemoEpoch epoch_{};
  /// The key of the request's first n messages is at n.
  std::vector<std::uint64_t> keys_;
  /// Set if the opening is worth remembering and this is the first chat to have it.
  std::optional<std::uint64_t> new_opening_;

  /// The best comes first.
  std::vector<Base> bases_;
  std::size_t bases_tried_ = 0;

  // The present attempt.
  Step step_ = Step::whole;
  Base base_;
  EditKind kind_;
  std::optional<ShortChat> short_chat_;
  std::shared_ptr<const ShortChatTokens> short_tokens_;
  bool short_tokens_are_old_ = false;

  std::optional<Outcome> outcome_;
};

}  // namespace kvatlas
