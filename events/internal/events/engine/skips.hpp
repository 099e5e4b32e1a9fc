#pragma once

#include <array>
#include <cstdint>
#include <string_view>

namespace kvatlas {

/// Why an event, or a whole batch, was not used. docs/compatibility.md explains each.
enum class Skip : std::uint8_t {
  unknown_event,
  malformed_event,
  unknown_medium,
  other_owner,
  other_cache_group,
  other_block_size,
  partial_block,
  token_count,
  unnamed_adapter,
  unknown_offloaded_block,
  keyed_block_limit,
  unknown_parent,
  other_rank,
  unknown_topic,
  duplicate,
};

inline constexpr std::array<std::string_view, 15> skip_names{
    "unknown_event",     "malformed_event", "unknown_medium", "other_owner",     "other_cache_group",
    "other_block_size",  "partial_block",   "token_count",    "unnamed_adapter", "unknown_offloaded_block",
    "keyed_block_limit", "unknown_parent",  "other_rank",     "unknown_topic",   "duplicate"};

class SkipCounts {
 public:
  void add(Skip reason) { ++counts_[static_cast<std::size_t>(reason)]; }
  std::uint64_t operator[](Skip reason) const { return counts_[static_cast<std::size_t>(reason)]; }

  /// Calls visit(name, count) for each reason that has occurred.
  template <typename Visit>
  void each(Visit visit) const {
    for (std::size_t i = 0; i < counts_.size(); ++i) {
      if (counts_[i] > 0) visit(skip_names[i], counts_[i]);
    }
  }

  friend SkipCounts operator+(SkipCounts sum, const SkipCounts& more) {
    for (std::size_t i = 0; i < sum.counts_.size(); ++i) sum.counts_[i] += more.counts_[i];
    return sum;
  }
  friend bool operator==(const SkipCounts&, const SkipCounts&) = default;

 private:
  std::array<std::uint64_t, skip_names.size()> counts_{};
};

}  // namespace kvatlas
