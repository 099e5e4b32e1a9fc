#include "routing/tokens/token_check.hpp"

#include <fmt/core.h>

namespace kvatlas {

TokenCheck::TokenCheck(Tokenizer& tokenizer, TokenizeCall call, Subject subject)
    : tokenizer_(tokenizer),
      call_(std::move(call)),
      subject_(std::move(subject)),
      is_admitted_(tokenizer.begin_check(call_.server, call_.body.size())) {}

TokenCheck::~TokenCheck() {
  if (is_admitted_) tokenizer_.end_check(call_.server, call_.body.size());
  if (!is_judged_) subject_.trust->record_skipped_check(subject_.kind);
}

void TokenCheck::take_reply(const TokenizeReply& reply, Time now) {
  std::optional<EngineTokens> tokens = reply.status == 200 ? read_engine_tokens(reply.body) : std::nullopt;
  if (!tokens) return;
  is_judged_ = true;
  const HashedPrompt whole(std::move(*tokens), subject_.hashing);
  const std::optional<std::size_t> difference = subject_.prompt->first_difference(whole.prompt);
  if (difference) {
    subject_.trust->record_difference(
        subject_.epoch,
        fmt::format(
            "a prompt that was worked out from an earlier turn differed from the engine's after {} of {} tokens",
            *difference, whole.prompt.length),
        now);
  }
  tokenizer_.record_check(whole.prompt.length, !difference);
}

void LengthCheck::compare(std::uint64_t prompt_tokens) const {
  if (!trust) return;
  if (!is_edit) {
    trust->usage_agrees = prompt_tokens == length;
  } else if (const auto remembered = prompt.lock()) {
    remembered->is_doubted = prompt_tokens != length && trust->usage_agrees;
  }
}

}  // namespace kvatlas
