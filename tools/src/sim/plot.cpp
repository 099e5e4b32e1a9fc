#include "plot.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace kvatlas::sim {
namespace {

constexpr double width = 520;
constexpr double height = 300;
constexpr double left = 56;
constexpr double right = width - 20;
constexpr double top = 10;
constexpr double bottom = height - 44;

std::string short_number(double value) {
  if (value >= 1e6) return fmt::format("{:.3g}M", value / 1e6);
  if (value >= 1e4) return fmt::format("{:.3g}k", value / 1e3);
  return fmt::format("{:.4g}", value);
}

/// Maps values to pixels. The first and the last mark are its ends.
class Scale {
 public:
  Scale(const Axis& axis, const std::vector<double>& values, double from, double to)
      : logarithmic_(axis.logarithmic), marks_(axis.marks), from_(from), to_(to) {
    if (marks_.size() >= 2) return;
    marks_.clear();
    constexpr double tiny = 1e-3;
    const double most = std::max(std::ranges::max(values), tiny);
    if (logarithmic_) {
      marks_.push_back(std::pow(10, std::floor(std::log10(std::max(std::ranges::min(values), tiny)))));
      do {
        marks_.push_back(marks_.back() * 10);
      } while (marks_.back() < most);
      return;
    }
    const double power = std::pow(10, std::floor(std::log10(most / 6)));
    const double rough = most / 6 / power;
    const double step = power * (rough <= 2 ? 2 : rough <= 5 ? 5 : 10);
    for (int index = 0; marks_.empty() || marks_.back() < most; ++index) marks_.push_back(index * step);
  }

  const std::vector<double>& marks() const { return marks_; }

  double operator()(double value) const {
    const double low = marks_.front();
    const double high = marks_.back();
    value = std::clamp(value, low, high);
    return std::lerp(from_, to_,
                     logarithmic_ ? std::log(value / low) / std::log(high / low) : (value - low) / (high - low));
  }

 private:
  bool logarithmic_;
  std::vector<double> marks_;
  double from_;
  double to_;
};

std::string figure(std::string_view caption, double svg_height, std::string_view drawing,
                   const std::vector<Series>& keys) {
  std::string legend;
  for (const Series& key : keys) {
    legend += fmt::format(R"(<span><i style="background:{}"></i>{}</span>)", key.colour, escape_html(key.name));
  }
  return fmt::format(
      R"(<figure><figcaption>{0}</figcaption><svg viewBox="0 0 {1} {2}" role="img" aria-label="{0}">{3}</svg>)"
      "<p class=\"legend\">{4}</p></figure>\n",
      escape_html(caption), width, svg_height, drawing, legend);
}

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor, escape_html(text));
}

}  // namespace

std::string escape_html(std::string_view text) {
  std::string escaped;
  for (const char character : text) {
    if (std::string_view("&<>\"'").find(character) == std::string_view::npos) {
      escaped += character;
    } else {
      escaped += fmt::format("&#{};", static_cast<int>(character));
    }
  }
  return escaped;
}

std::string line_plot(std::string_view caption, const Axis& x, const Axis& y, const std::vector<Series>& series) {
  std::vector<double> xs;
  std::vector<double> ys;
  for (const Series& line : series) {
    for (const auto& [along, up] : line.points) {
      xs.push_back(along);
      ys.push_back(up);
    }
  }
  const Scale across(x, xs, left, right);
  const Scale upward(y, ys, bottom, top);

  std::string drawing;
  for (const double mark : across.marks()) {
    drawing += fmt::format(R"(<path class="grid" d="M{:.1f} {}V{}"/>)", across(mark), top, bottom);
    drawing += label(across(mark), bottom + 16, "middle", short_number(mark));
  }
  for (const double mark : upward.marks()) {
    drawing += fmt::format(R"(<path class="grid" d="M{} {:.1f}H{}"/>)", left, upward(mark), right);
    drawing += label(left - 6, upward(mark) + 4, "end", short_number(mark));
  }
  drawing += label((left + right) / 2, height - 6, "middle", x.label);
  drawing += "<g transform=\"rotate(-90)\">" + label(-(top + bottom) / 2, 13, "middle", y.label) + "</g>";

  // The first series is drawn last, so that it lies on top.
  for (auto line = series.rbegin(); line != series.rend(); ++line) {
    std::string points;
    for (const auto& [along, up] : line->points) points += fmt::format("{:.1f},{:.1f} ", across(along), upward(up));
    drawing += fmt::format(R"(<polyline stroke="{}" stroke-dasharray="{}" points="{}"><title>{}</title></polyline>)",
                           line->colour, line->dashed ? "6 5" : "none", points, escape_html(line->name));
  }
  return figure(caption, height, drawing, series);
}

std::string share_plot(std::string_view caption, const std::vector<Series>& parts, const std::vector<Bar>& bars) {
  constexpr double row_height = 44;
  constexpr double bars_left = 92;
  constexpr double least_labelled_share = 0.08;
  std::string drawing;
  double y = top;
  for (const Bar& bar : bars) {
    drawing += label(bars_left - 8, y + 20, "end", bar.name);
    double x = bars_left;
    for (std::size_t part = 0; part < parts.size(); ++part) {
      const double length = bar.shares[part] * (right - bars_left);
      const std::string share = fmt::format("{:.0f}%", 100 * bar.shares[part]);
      drawing +=
          fmt::format(R"(<rect x="{:.1f}" y="{}" width="{:.1f}" height="32" fill="{}"><title>{}: {}</title></rect>)", x,
                      y, length, parts[part].colour, escape_html(parts[part].name), share);
      if (bar.shares[part] >= least_labelled_share) {
        drawing += "<g class=\"share\">" + label(x + length / 2, y + 20, "middle", share) + "</g>";
      }
      x += length;
    }
    y += row_height;
  }
  return figure(caption, y, drawing, parts);
}

}  // namespace kvatlas::sim
