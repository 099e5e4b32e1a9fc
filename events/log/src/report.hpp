// What a replay prints on standard output.
#pragma once

#include "log_input.hpp"
#include "log_state.hpp"
#include "prefix_history.hpp"
#include "timeline.hpp"

namespace kvatlas::logs {

void print_summary(const LogState& state, const InputTotals& totals, const Timeline& timeline, bool json);

/// Prints changes as they come, as a table or as one JSON object, which finish() closes.
class PrefixPrinter {
 public:
  explicit PrefixPrinter(bool json) : json_(json) {}
  void print(const PrefixChange& change, const std::optional<std::string>& time, const std::string& place);
  void finish();

 private:
  const bool json_;
  bool started_ = false;
};

}  // namespace kvatlas::logs
