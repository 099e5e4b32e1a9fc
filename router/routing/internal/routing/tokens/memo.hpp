// Remembers the prompts of recent chats, so that only a chat's new turn has to be tokenized.
//
// A key is a hash of everything that the entry depends on, the model's MemoEpoch included, so nothing is ever updated.
// When the memo is full, the entries that were used longest ago go first. Every method is thread-safe.
#pragma once

#include <list>
#include <unordered_map>

#include "routing/tokens/edit_trust.hpp"
#include "routing/tokens/remembered_prompt.hpp"

namespace kvatlas {

/// What the engine makes of a short chat (short_chat.hpp).
struct ShortChatTokens {
  std::vector<Token> tokens;
  /// How many of them, at the end, are the same whatever the messages say.
  std::size_t ending = 0;
};

/// Both are null in an entry that only says that its key has been seen.
struct MemoEntry {
  std::shared_ptr<const RememberedPrompt> prompt;
  std::shared_ptr<const ShortChatTokens> short_chat;
};

struct MemoStats {
  std::size_t bytes = 0;
  /// For each model that has fallen back to whole prompts, what differed.
  std::map<std::string, std::string> differences;
};

/// It must outlive all that it hands out.
class TokenMemo {
 public:
  explicit TokenMemo(std::size_t max_bytes) : max_bytes_(max_bytes) {}

  std::optional<MemoEntry> find(std::uint64_t key);
  void put(std::uint64_t key, MemoEntry entry);
  /// Puts a prompt under `key`, and returns it. `earlier` is the one that it was made from, or null.
  std::shared_ptr<const RememberedPrompt> remember(std::uint64_t key, const Prompt& prompt, const Hashing& hashing,
                                                   const RememberedPrompt* earlier);

  std::shared_ptr<EditTrust> trust_of(const std::string& model);

  MemoStats stats(Time now) const;

 private:
  struct Slot {
    Slot(std::uint64_t its_key, MemoEntry its_entry, std::atomic<std::size_t>& total_bytes);

    std::uint64_t key;
    MemoEntry entry;
    Charge charge;
  };

  const std::size_t max_bytes_;
  std::atomic<std::size_t> bytes_ = 0;

  mutable std::mutex mutex_;
  /// The most recently used is last.
  std::list<Slot> slots_;
  std::unordered_map<std::uint64_t, std::list<Slot>::iterator> by_key_;
  std::map<std::string, std::shared_ptr<EditTrust>> models_;
};

}  // namespace kvatlas
