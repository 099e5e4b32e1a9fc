// A study as text, as JSON and as a page.
#pragma once

#include "tools/sim/study.hpp"

namespace kvatlas::sim {

struct Table {
  std::string caption;
  /// The first holds the headings.
  std::vector<std::vector<std::string>> rows;
  std::string conclusion;
};

/// One sentence on the trace and the fleet.
std::string setting_of(const Study& study);
Table policy_table(const Study& study);
Table miss_table(const Study& study);
/// Only if the study has a sweep.
Table sweep_table(const Study& study);

std::string text_report(const Study& study);
std::string json_report(const Study& study);
/// It needs no other file and holds no script.
std::string html_report(const Study& study);

}  // namespace kvatlas::sim
