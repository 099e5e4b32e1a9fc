#include <fmt/core.h>

#include "base/table.hpp"
#include "tools/sim/report.hpp"
#include "wording.hpp"

namespace kvatlas::sim {
namespace {

constexpr std::size_t line_width = 110;
constexpr std::size_t term_width = 14;

/// Breaks the text at spaces. The first line starts with `lead`, and the others are indented as far.
std::string wrapped(std::string_view lead, std::string_view text) {
  const std::size_t room = line_width - lead.size();
  std::string lines(lead);
  while (text.size() > room) {
    const std::size_t space = text.rfind(' ', room);
    if (space == std::string_view::npos) break;
    lines += fmt::format("{}\n{:{}}", text.substr(0, space), "", lead.size());
    text.remove_prefix(space + 1);
  }
  return lines.append(text) + "\n";
}

std::string aligned(const Table& table) {
  return fmt::format("\n{}\n{}{}", table.caption, format_table(table.rows),
                     table.note.empty() ? "" : wrapped("", table.note));
}

}  // namespace

std::string text_report(const Study& study) {
  std::string text;
  for (const Entry& answer : conclusions(study)) text += answer.heading + "\n" + wrapped("  ", answer.text);
  if (const std::vector<std::string> found = warnings(study); !found.empty()) {
    text += "\nWarnings\n";
    for (const std::string& warning : found) text += wrapped("- ", warning);
  }
  text += fmt::format("\nSimulation of {}\n{}", printable(study.title), wrapped("", setting_of(study)));
  text += aligned(policy_table(study)) + aligned(miss_table(study));
  for (const Table& table : sizing_tables(study)) text += aligned(table);
  text += "\nTerms\n";
  for (const Entry& term : terms(study)) text += wrapped(fmt::format("{:{}}", term.heading, term_width), term.text);
  return text;
}

}  // namespace kvatlas::sim
