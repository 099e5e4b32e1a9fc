// How far one model's prompts can be worked out from earlier ones, and which of them to check.
//
// 1. The first edit of each kind is checked against whole tokenization, and after that one edit in 32. So is the next
//    edit of a prompt for which the engine has counted another number of tokens.
// 2. A check costs the engine a whole prompt, so there is a budget: 4 checks to begin with, and one more for each 16
//    edits.
// 3. On a difference, all that is remembered of the model is dropped, and its prompts are tokenized whole for 10
//    minutes. Then rule 1 starts over. Each further difference doubles the time, up to about 11 hours.
// 4. A kind of edit that has failed three times in a row is tried only once in 16 times.
//
// Every method is thread-safe.
#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <string>

#include "base/time.hpp"
#include "routing/openai/routes.hpp"

namespace kvatlas {

/// What a template may treat differently. One kind may be right where another is wrong.
struct EditKind {
  /// What is edited: the same request, its longest known start, the turn of its last user before that, or its opening.
  enum class Base : std::uint8_t { repeat, latest, last_user, opening };

  Route route = Route::chat;
  Base base = Base::latest;
  bool leaves_messages_out = false;
  bool adds_user = false;
  bool adds_reasoning = false;
  bool adds_tool_result = false;
  bool adds_media = false;

  friend auto operator<=>(const EditKind&, const EditKind&) = default;
};

/// Stands for what is remembered of a model between two times at which it is dropped. It is never used twice.
enum class MemoEpoch : std::uint64_t {};

class EditTrust {
 public:
  explicit EditTrust(std::string model);

  /// Nothing while the model's prompts are tokenized whole.
  std::optional<MemoEpoch> epoch(Time now) const;
  /// What made it fall back, for as long as that lasts. Otherwise it is empty.
  std::string difference(Time now) const;

  bool should_try(const EditKind& kind);
  void record_failure(const EditKind& kind);
  /// Returns whether to check this edit. Call record_skipped_check() if that comes to nothing.
  bool record_edit(const EditKind& kind, bool base_is_doubted);
  void record_skipped_check(const EditKind& kind);

  // These two change nothing unless `epoch` is the present one.
  void record_difference(MemoEpoch epoch, std::string difference, Time now);
  /// The engines render a chat differently than before. That is no fault of an edit, so nothing falls back.
  /// Returns the epoch that follows.
  MemoEpoch record_new_template(MemoEpoch epoch);

  /// Whether the engine's `usage` agreed with the length of the last prompt that was tokenized whole. If it does not,
  /// it says nothing about an edit either.
  std::atomic<bool> usage_agrees = false;

 private:
  struct KindRecord {
    bool is_checked = false;
    std::uint32_t failures_in_a_row = 0;
  };

  void begin_epoch();

  const std::string model_;
  mutable std::mutex mutex_;
  MemoEpoch epoch_{};
  std::map<EditKind, KindRecord> kinds_;
  /// Counted in edits.
  int budget_ = 0;
  int edits_since_check_ = 0;

  int differences_ = 0;
  Time whole_until_ = Time::min();
  std::string difference_;
};

}  // namespace kvatlas
