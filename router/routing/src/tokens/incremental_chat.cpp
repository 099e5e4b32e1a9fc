#include "incremental_chat.hpp"

#include <algorithm>

#include "events/block_hashing.hpp"

namespace kvatlas {
namespace {

/// Less than this is tokenized in about the time that one call takes anyway.
constexpr std::size_t min_remembered_bytes = 4096;
/// A message's last characters may form one token with the template's first, and so change the next one too.
constexpr std::size_t merging_tokens = 2;

/// With any of these, the client may have changed how the messages become tokens.
constexpr std::string_view whole_prompt_keys[] = {"chat_template", "truncate_prompt_tokens", "input_ids",
                                                  "previous_input_messages"};

std::uint64_t chain(std::uint64_t hash, std::uint64_t next) {
  return hash_bytes({reinterpret_cast<const char*>(&next), sizeof next}, hash);
}

std::size_t common_end(std::span<const Token> one, std::span<const Token> other) {
  return static_cast<std::size_t>(std::mismatch(one.rbegin(), one.rend(), other.rbegin(), other.rend()).first -
                                  one.rbegin());
}

bool is_user(const Message& message) { return message.speaker == Speaker::user; }

/// The assistant's turns since the user last spoke, with the results of their calls.
std::span<const Message> open_loop(std::span<const Message> messages) {
  std::size_t start = messages.size();
  for (std::size_t at = messages.size(); at-- > 0 && !is_user(messages[at]);) {
    if (messages[at].speaker == Speaker::assistant) start = at;
  }
  return messages.subspan(start);
}

std::size_t prompt_bytes(const InferenceRequest& request) {
  std::size_t bytes = 0;
  for (const TemplateMember& member : request.template_members) bytes += member.value.size();
  return bytes;
}

/// Hashes all but the messages.
std::uint64_t hash_arguments(const InferenceRequest& request, const Hashing& hashing, std::uint64_t scope) {
  std::uint64_t key = chain(hash_bytes(request.model, scope), static_cast<std::uint64_t>(request.route));
  key = chain(key, static_cast<std::uint64_t>(hashing.seed));
  for (const BlockForm form : hashing.forms) key = chain(chain(key, form.size), form.looks_ahead);
  // A sum does not depend on the order of the members.
  std::uint64_t members = 0;
  for (const TemplateMember& member : request.template_members) {
    if (member.name == conversation_key(request)) continue;
    members +=
        hash_bytes(member.name, member.name == "system" ? hash_system_prompt(member.value) : hash_bytes(member.value));
  }
  return chain(key, members);
}

}  // namespace

bool IncrementalChat::applies_to(const InferenceRequest& request) {
  const auto is_set = [&](std::string_view name) { return !request.value_of(name).empty(); };
  const Conversation& conversation = request.conversation;
  return !conversation.has_more_messages && prompt_bytes(request) >= min_remembered_bytes &&
         count_system_messages(conversation.messages) < conversation.messages.size() &&
         std::ranges::none_of(whole_prompt_keys, is_set) && request.value_of("truncation") != R"("auto")";
}

IncrementalChat::IncrementalChat(TokenMemo& memo, EditTrust& trust, MemoEpoch epoch, const InferenceRequest& request,
                                 BodyForm form, const Hashing& hashing, std::uint64_t scope)
    : memo_(memo),
      trust_(trust),
      request_(request),
      messages_(request.conversation.messages),
      form_(form),
      hashing_(hashing),
      arguments_(hash_arguments(request, hashing, scope)) {
  enter(epoch);
  find_bases();
  try_next_base();
}

void IncrementalChat::enter(MemoEpoch epoch) {
  epoch_ = epoch;
  keys_.reserve(messages_.size() + 1);
  keys_.assign(1, chain(arguments_, static_cast<std::uint64_t>(epoch)));
  for (const Message& message : messages_) keys_.push_back(chain(keys_.back(), message.hash));
}

/// After the latest base comes the request with which its tool loop began. Many templates show the assistant's
/// reasoning only until the user speaks again, so a user's message after a loop with reasoning skips the latest base at
/// once.
void IncrementalChat::find_bases() {
  using enum EditKind::Base;
  const std::size_t system_messages = count_system_messages(messages_);
  bool adds_user = false;
  std::optional<std::size_t> loop_start;
  for (std::size_t known = messages_.size(); known > system_messages; --known) {
    if (known < messages_.size()) {
      // The short chat has none of the real tools, and none of the real calls.
      if (messages_[known].changes_tools) return;
      adds_user = adds_user || is_user(messages_[known]);
      if (messages_[known].has_tool_result || (loop_start && known > *loop_start)) continue;
    }
    const auto prompt = memo_.find(keys_[known]).value_or(MemoEntry()).prompt;
    if (!prompt) continue;
    const std::span<const Message> loop = open_loop(messages_.first(known));
    const bool is_rewritten = adds_user && std::ranges::any_of(loop, &Message::has_reasoning);
    if (loop_start ? loop.empty() : !is_rewritten) {
      bases_.push_back({known, known == messages_.size() ? repeat : loop_start ? last_user : latest, prompt});
    }
    if (loop.empty()) break;
    loop_start = known - loop.size();
  }
  add_opening();
}

/// An opening takes a call of its own, which pays only once a second chat has it.
void IncrementalChat::add_opening() {
  const std::size_t known = count_system_messages(messages_);
  const auto rest = messages_.subspan(known);
  const auto rest_bytes = static_cast<std::size_t>(rest.back().json.end() - rest.front().json.begin());
  const std::size_t opening_bytes = prompt_bytes(request_) - rest_bytes;
  if (opening_bytes < std::max(min_remembered_bytes, rest_bytes / 4)) return;
  if (std::ranges::any_of(rest, &Message::changes_tools)) return;
  if (const std::optional<MemoEntry> entry = memo_.find(keys_[known])) {
    bases_.push_back({known, EditKind::Base::opening, entry->prompt});
  } else {
    new_opening_ = keys_[known];
  }
}

void IncrementalChat::try_next_base() {
  while (bases_tried_ < bases_.size()) {
    base_ = bases_[bases_tried_++];
    kind_ = {request_.route, base_.kind};
    if (base_.kind == EditKind::Base::repeat) {
      if (finish_with({})) return;
      continue;
    }
    const auto added = messages_.subspan(base_.messages);
    kind_.leaves_messages_out = short_chat_.emplace(request_, form_, base_.messages).leaves_messages_out();
    kind_.adds_user = std::ranges::any_of(added, is_user);
    kind_.adds_reasoning = std::ranges::any_of(added, &Message::has_reasoning);
    kind_.adds_tool_result = std::ranges::any_of(added, &Message::has_tool_result);
    kind_.adds_media = std::ranges::any_of(added, &Message::has_media);
    if (!short_chat_->is_short() || !trust_.should_try(kind_)) continue;
    if (base_.prompt) return find_short_chat();
    step_ = Step::opening;
    return;
  }
  step_ = Step::whole;
}

std::uint64_t IncrementalChat::short_chat_key() const { return chain(keys_.front(), short_chat_->hash()); }

void IncrementalChat::find_short_chat() {
  short_tokens_ = memo_.find(short_chat_key()).value_or(MemoEntry()).short_chat;
  short_tokens_are_old_ = short_tokens_ != nullptr;
  step_ = short_tokens_ ? Step::new_messages : Step::short_chat;
}

std::string IncrementalChat::next_body() const {
  switch (step_) {
    case Step::opening:
      return opening_body(request_, form_);
    case Step::short_chat:
    case Step::short_chat_again:
      return short_chat_->alone();
    case Step::reworded:
      return short_chat_->reworded();
    case Step::new_messages:
      return short_chat_->with_new_messages();
    case Step::whole:
      break;
  }
  return tokenize_body(request_, form_);
}

void IncrementalChat::take(EngineTokens answer) {
  switch (step_) {
    case Step::opening: {
      const HashedPrompt opening(std::move(answer), hashing_);
      base_.prompt = memo_.remember(keys_[base_.messages], opening.prompt, hashing_, nullptr);
      return find_short_chat();
    }
    case Step::short_chat:
      short_tokens_ = std::make_shared<ShortChatTokens>(ShortChatTokens{{answer.tokens.begin(), answer.tokens.end()}});
      step_ = Step::reworded;
      return;
    case Step::reworded: {
      const std::size_t ending = common_end(short_tokens_->tokens, answer.tokens);
      short_tokens_ = std::make_shared<ShortChatTokens>(ShortChatTokens{short_tokens_->tokens, ending});
      memo_.put(short_chat_key(), {.short_chat = short_tokens_});
      step_ = Step::new_messages;
      return;
    }
    case Step::new_messages:
      if (try_edit(std::move(answer))) return;
      if (!short_tokens_are_old_) return take_refusal();
      step_ = Step::short_chat_again;
      return;
    case Step::short_chat_again:
      if (std::ranges::equal(answer.tokens, short_tokens_->tokens)) return take_refusal();
      // The engine has been restarted with another template, or its template shows today's date.
      enter(trust_.record_new_template(epoch_));
      step_ = Step::whole;
      return;
    case Step::whole:
      return finish_with_whole(std::move(answer));
  }
}

void IncrementalChat::take_refusal() {
  trust_.record_failure(kind_);
  try_next_base();
}

bool IncrementalChat::try_edit(EngineTokens with_new_messages) {
  const std::vector<Token>& alone = short_tokens_->tokens;
  TokenList& tokens = with_new_messages.tokens;
  const auto kept = static_cast<std::size_t>(std::ranges::mismatch(alone, tokens).in1 - alone.begin());
  const std::size_t removed = alone.size() - kept;
  const std::span<const Token> last_tokens = base_.prompt->last_tokens();
  const std::size_t shared = common_end(alone, last_tokens);
  const bool ends_alike = shared + merging_tokens >= std::min(short_tokens_->ending, last_tokens.size());
  if (shared <= removed || !ends_alike) return false;

  tokens.erase(tokens.begin(), tokens.begin() + static_cast<std::ptrdiff_t>(kept));
  for (Image& image : with_new_messages.images) {
    if (image.offset < kept) return false;
    image.offset -= static_cast<std::uint32_t>(kept);
  }
  return finish_with({removed, std::move(with_new_messages)});
}

bool IncrementalChat::finish_with(const Edit& edit) {
  std::optional<HashedPrompt> hashed = base_.prompt->edited(edit, hashing_);
  if (!hashed || hashed->prompt.hashes.size() == max_prompt_blocks) return false;
  const bool is_repeat = base_.kind == EditKind::Base::repeat;
  auto remembered =
      is_repeat ? base_.prompt : memo_.remember(keys_.back(), hashed->prompt, hashing_, base_.prompt.get());
  const std::size_t known_tokens = hashed->prompt.length - edit.added.tokens.size();
  const bool needs_check = trust_.record_edit(kind_, base_.prompt->is_doubted);
  outcome_.emplace(Outcome{std::move(*hashed), std::move(remembered), kind_, known_tokens, needs_check});
  return true;
}

void IncrementalChat::finish_with_whole(EngineTokens whole) {
  Outcome& outcome = outcome_.emplace(Outcome{HashedPrompt(std::move(whole), hashing_)});
  const Prompt& prompt = outcome.hashed.prompt;
  if (prompt.tokens.empty() || prompt.hashes.size() == max_prompt_blocks) return;
  outcome.remembered = memo_.remember(keys_.back(), prompt, hashing_, base_.prompt.get());
  if (new_opening_) memo_.put(*new_opening_, {});
}

}  // namespace kvatlas
