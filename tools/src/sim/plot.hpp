// Plots as inline SVG.
#pragma once

#include <string>
#include <vector>

namespace kvatlas::sim {

std::string escape_html(std::string_view text);

struct Series {
  std::string name;
  /// A CSS colour.
  std::string_view colour;
  bool dashed = false;
  std::vector<std::pair<double, double>> points;
};

struct Axis {
  std::string label;
  bool logarithmic = false;
  /// Where its marks go. If there are none, round numbers are chosen.
  std::vector<double> marks;
};

/// A <figure> with a line for each series, and a legend.
std::string line_plot(std::string_view caption, const Axis& x, const Axis& y, const std::vector<Series>& series);

struct Bar {
  std::string name;
  /// They add up to 1.
  std::vector<double> shares;
};

/// A <figure> with one bar a row. `parts` name and colour the shares.
std::string share_plot(std::string_view caption, const std::vector<Series>& parts, const std::vector<Bar>& bars);

}  // namespace kvatlas::sim
