// What the reports say, apart from how they lay it out. The text and the page have the same words.
#pragma once

#include "tools/sim/study.hpp"

namespace kvatlas::sim {

/// A simulated router always has the tokens, so that cause of misses is left out.
inline constexpr std::array simulated_miss_causes = {MissCause::never_seen, MissCause::evicted, MissCause::passed_over,
                                                     MissCause::out_of_sync};

/// A question with its answer, or a term with its meaning.
struct Entry {
  std::string heading;
  std::string text;
};

struct Table {
  std::string caption;
  /// The first holds the headings.
  std::vector<std::vector<std::string>> rows;
  std::string note;
};

// These give "-" for a figure that is unknown.
std::string percent(double share);
std::string in_seconds(double seconds);
/// Such as 1,048,576.
std::string grouped(std::uint64_t number);
/// Such as "1 worker" or "8 workers".
std::string counted(std::uint64_t number, std::string_view noun);
double missed_share(const Outcome& outcome, MissCause cause);

/// The policies that finished any request, as positions in the study, best first.
std::vector<std::size_t> ranking(const Study& study);
std::vector<Entry> conclusions(const Study& study);
/// A sentence or two for each reason to doubt the conclusions.
std::vector<std::string> warnings(const Study& study);

/// What was simulated.
std::string setting_of(const Study& study);
Table policy_table(const Study& study);
Table miss_table(const Study& study);
/// The tables of sessions and of fleet sizes, as far as the study has those.
std::vector<Table> sizing_tables(const Study& study);
/// The terms that this study's report uses.
std::vector<Entry> terms(const Study& study);

}  // namespace kvatlas::sim
