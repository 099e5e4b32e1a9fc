#include "routing/tokens/edit_trust.hpp"

#include <algorithm>

#include "base/log.hpp"
#include "base/random.hpp"

namespace kvatlas {
namespace {

constexpr int edits_per_sample = 32;
constexpr int cost_of_check = 16;
constexpr int full_budget = 4 * cost_of_check;
/// A doubted prompt is likely to be wrong, so its check may overdraw the budget.
constexpr int overdraft = 2 * cost_of_check;

constexpr std::uint32_t max_failures_in_a_row = 3;
constexpr std::uint32_t turns_per_retry = 16;

constexpr Duration first_fallback = std::chrono::minutes(10);
constexpr int max_doublings = 6;

}  // namespace

EditTrust::EditTrust(std::string model) : model_(std::move(model)) { begin_epoch(); }

void EditTrust::begin_epoch() {
  epoch_ = MemoEpoch{random_word()};
  kinds_.clear();
  budget_ = full_budget;
  edits_since_check_ = 0;
}

std::optional<MemoEpoch> EditTrust::epoch(Time now) const {
  const std::lock_guard lock(mutex_);
  return now < whole_until_ ? std::nullopt : std::optional(epoch_);
}

std::string EditTrust::difference(Time now) const {
  const std::lock_guard lock(mutex_);
  return now < whole_until_ ? difference_ : std::string();
}

bool EditTrust::should_try(const EditKind& kind) {
  const std::lock_guard lock(mutex_);
  std::uint32_t& failures = kinds_[kind].failures_in_a_row;
  // A turn that is not tried counts as a failure too.
  return failures < max_failures_in_a_row || ++failures % turns_per_retry == 0;
}

void EditTrust::record_failure(const EditKind& kind) {
  const std::lock_guard lock(mutex_);
  ++kinds_[kind].failures_in_a_row;
}

bool EditTrust::record_edit(const EditKind& kind, bool base_is_doubted) {
  const std::lock_guard lock(mutex_);
  KindRecord& record = kinds_[kind];
  record.failures_in_a_row = 0;
  budget_ = std::min(budget_ + 1, full_budget);
  edits_since_check_ = std::min(edits_since_check_ + 1, edits_per_sample);
  const bool is_new = !record.is_checked && kind.base != EditKind::Base::repeat;
  const bool is_due = is_new || base_is_doubted || edits_since_check_ == edits_per_sample;
  if (!is_due || budget_ + (base_is_doubted ? overdraft : 0) < cost_of_check) return false;
  budget_ -= cost_of_check;
  edits_since_check_ = 0;
  record.is_checked = true;
  return true;
}

void EditTrust::record_skipped_check(const EditKind& kind) {
  const std::lock_guard lock(mutex_);
  kinds_[kind].is_checked = false;
}

void EditTrust::record_difference(MemoEpoch epoch, std::string difference, Time now) {
  const std::lock_guard lock(mutex_);
  if (epoch != epoch_) return;
  const Duration fallback = first_fallback * (1 << differences_);
  differences_ = std::min(differences_ + 1, max_doublings);
  whole_until_ = now + fallback;
  difference_ = std::move(difference);
  begin_epoch();
  log::info("tokenizing whole prompts of model {} for {} minutes: {}", model_, fallback / std::chrono::minutes(1),
            difference_);
}

MemoEpoch EditTrust::record_new_template(MemoEpoch epoch) {
  const std::lock_guard lock(mutex_);
  if (epoch != epoch_) return epoch_;
  begin_epoch();
  log::debug("model {} renders chats differently than before, so its remembered prompts are dropped", model_);
  return epoch_;
}

}  // namespace kvatlas
