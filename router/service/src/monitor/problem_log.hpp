// Logs each warning when it comes and when it goes. Workers that have the same one share a line. Not thread-safe.
#pragma once

#include "service/monitor/report.hpp"

namespace kvatlas {

class ProblemLog {
 public:
  void look(const Report& report);

 private:
  /// For each place that has a problem, how many looks in a row have found it.
  using Looks = std::map<std::string, unsigned>;

  /// Both are by the problem's code.
  std::map<std::string_view, Looks> looks_;
  std::map<std::string_view, Time> last_warned_;
};

}  // namespace kvatlas
