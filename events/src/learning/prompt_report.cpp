#include "events/learning/prompt_report.hpp"

#include <utility>

namespace kvatlas {
namespace {

/// The report itself, and its entries in the tables that hold it.
constexpr std::size_t report_overhead_bytes = 256;

}  // namespace

std::size_t memory_of(const PromptSent& prompt) {
  return report_overhead_bytes + (prompt.hashes.size() + prompt.unsalted_tail.size()) * sizeof(LocalHash);
}

void PromptInbox::push(PromptReport report, Time now) {
  const auto* const sent = std::get_if<PromptSent>(&report);
  const std::size_t bytes = sent != nullptr ? memory_of(*sent) : report_overhead_bytes;
  const std::lock_guard guard(mutex_);
  if (bytes_ + bytes > max_bytes) return;
  bytes_ += bytes;
  entries_.push_back({now, std::move(report)});
}

std::vector<PromptInbox::Entry> PromptInbox::take() {
  const std::lock_guard guard(mutex_);
  bytes_ = 0;
  return std::exchange(entries_, {});
}

}  // namespace kvatlas
