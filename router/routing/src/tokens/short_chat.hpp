// A short chat stands in for the messages whose tokens are known, so that the engine can be asked about the rest.
//
// It keeps what chat templates react to: which of a system prompt and tools there are, who spoke last, and whether they
// reasoned or called tools. It has a stub in place of every text, and leaves most exchanges out. So it is the same for
// most turns of most chats, and its own tokens are seldom asked for.
#pragma once

#include "routing/openai/tokenize_body.hpp"

namespace kvatlas {

/// How many messages at the start are the system's.
std::size_t count_system_messages(std::span<const Message> messages);

/// Asks for a chat's opening: its real system prompt and tools, with a stub as the user's first message.
std::string opening_body(const InferenceRequest& request, BodyForm form);

class ShortChat {
 public:
  /// Stands in for the first `known` messages, or for the opening if those are all the system's. The request must
  /// outlive it.
  ShortChat(const InferenceRequest& request, BodyForm form, std::size_t known);

  /// False if the messages have so much structure that their stubs are not short. It must not be used then.
  bool is_short() const;
  /// Two short chats with the same hash and the same template arguments have the same tokens.
  std::uint64_t hash() const;
  bool leaves_messages_out() const { return leaves_messages_out_; }

  // The bodies that ask for its tokens.
  std::string alone() const;
  /// With other stubs. The tokens with which both end are the template's own.
  std::string reworded() const;
  std::string with_new_messages() const;

 private:
  std::string body(std::string_view messages, std::string_view system_stub) const;

  const InferenceRequest& request_;
  const BodyForm form_;
  const std::span<const Message> new_messages_;
  MessageList stubs_;
  bool is_opening_ = false;
  bool leaves_messages_out_ = false;
};

}  // namespace kvatlas
