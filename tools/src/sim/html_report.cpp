#include <fmt/core.h>

#include <algorithm>

#include "plot.hpp"
#include "tools/sim/report.hpp"
#include "wording.hpp"

namespace kvatlas::sim {
namespace {

constexpr std::string_view style = R"(
:root { color-scheme: light dark; --text: #1c2430; --faint: #5d6877; --line: #dde2e9; --page: #fff }
@media (prefers-color-scheme: dark) { :root { --text: #e4e8ee; --faint: #9aa5b4; --line: #333b47; --page: #14181f } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--text); background: var(--page); max-width: 1100px;
  margin: 32px auto; padding: 0 20px }
h1 { font-size: 24px; margin: 0; overflow-wrap: anywhere }
h2, figcaption { font-size: 16px; font-weight: 600; margin: 28px 0 8px }
p { color: var(--faint); margin: 6px 0 }
.table { overflow-x: auto }
.answers { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(240px, 100%), 1fr)); gap: 14px;
  margin: 20px 0 }
.answers div { border: 1px solid var(--line); border-radius: 8px; padding: 12px 16px }
.answers dt { color: var(--faint) }
.answers dd { margin: 0 }
.answers strong { display: block; font-size: 20px; line-height: 1.3; margin: 2px 0 6px }
.warnings { border-left: 4px solid #e69f00; padding-left: 16px; margin: 20px 0 }
.warnings h2, .warnings ul { margin: 0 }
.warnings ul { padding-left: 18px }
.terms { columns: 420px; column-gap: 36px; margin: 0 }
.terms div { break-inside: avoid; padding-bottom: 6px }
.terms dt, .terms dd { display: inline; margin: 0 }
.terms dt { font-weight: 600; margin-right: 6px }
.terms dd { color: var(--faint) }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums; white-space: nowrap }
th, td { padding: 6px 10px; text-align: right; border-bottom: 1px solid var(--line) }
th { color: var(--faint); font-weight: 500 }
tr > :first-child { text-align: left; padding-left: 0 }
.plots { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(420px, 100%), 1fr)); gap: 0 36px }
figure { margin: 0 }
svg text { font-size: 12px; fill: var(--faint) }
svg .share text { fill: #fff }
.grid { stroke: var(--line) }
polyline { fill: none; stroke-width: 2; stroke-linejoin: round }
.legend { display: flex; flex-wrap: wrap; gap: 0 14px; font-size: 13px }
.legend i { display: inline-block; width: 10px; height: 10px; border-radius: 2px; margin-right: 5px }
)";

/// All but the last are from Okabe and Ito's palette, which people with any colour vision can tell apart.
constexpr std::array<std::string_view, 7> colours = {"#0072b2", "#d55e00", "#e69f00", "#009e73",
                                                     "#cc79a7", "#56b4e9", "#8c564b"};
constexpr std::string_view grey = "#7d8795";

std::string html_of(const Table& table) {
  std::string html = fmt::format(R"(<section><h2>{}</h2><div class="table"><table>)", escape_html(table.caption));
  for (const auto& row : table.rows) {
    html += "<tr>";
    for (const std::string& cell : row) {
      html += fmt::format("<{0}>{1}</{0}>", &row == &table.rows.front() ? "th" : "td", escape_html(cell));
    }
    html += "</tr>\n";
  }
  return html + fmt::format("</table></div><p>{}</p></section>\n", escape_html(table.note));
}

/// The first sentence of each answer stands out.
std::string answers_of(const Study& study) {
  std::string html = R"(<dl class="answers">)";
  for (const Entry& answer : conclusions(study)) {
    const std::size_t end = std::min(answer.text.find(". "), answer.text.size() - 1);
    html += fmt::format("<div><dt>{}</dt><dd><strong>{}</strong>{}</dd></div>\n", escape_html(answer.heading),
                        escape_html(answer.text.substr(0, end)), escape_html(answer.text.substr(end + 1)));
  }
  return html + "</dl>\n";
}

std::string warnings_of(const Study& study) {
  std::string items;
  for (const std::string& warning : warnings(study)) items += fmt::format("<li>{}</li>\n", escape_html(warning));
  return items.empty() ? ""
                       : fmt::format("<section class=\"warnings\"><h2>Warnings</h2><ul>{}</ul></section>\n", items);
}

std::string terms_of(const Study& study) {
  std::string html = R"(<h2>Terms</h2><dl class="terms">)";
  for (const Entry& term : terms(study)) {
    html += fmt::format("<div><dt>{}</dt> <dd>{}</dd></div>\n", escape_html(term.heading), escape_html(term.text));
  }
  return html + "</dl>\n";
}

/// One for each policy, without points.
std::vector<Series> policy_series(const Study& study) {
  std::vector<Series> series;
  const std::vector<std::string> all = simulated_policies();
  for (const std::string& policy : study.plan.policies) {
    series.push_back({policy, colours.at(static_cast<std::size_t>(std::ranges::find(all, policy) - all.begin()))});
  }
  return series;
}

std::string cache_size_plot(const Study& study) {
  std::vector<Series> series = policy_series(study);
  series.push_back({"one pooled cache", grey, true});
  Axis sizes{"Cache tokens of each worker", true};
  for (const CurvePoint& point : study.curve) {
    const double size = sizes.marks.emplace_back(static_cast<double>(point.cache_tokens));
    for (std::size_t index = 0; index < point.hit_rates.size(); ++index) {
      series[index].points.emplace_back(size, 100 * point.hit_rates[index]);
    }
    series.back().points.emplace_back(size, 100 * point.pooled_hit_rate);
  }
  return line_plot("Hit rate against cache size", sizes, {"Hit rate (%)"}, series);
}

std::string miss_plot(const Study& study) {
  const Table table = miss_table(study);
  const std::array part_colours = {colours[3], grey, colours[1], colours[0], colours[4]};
  std::vector<Series> parts;
  for (std::size_t part = 0; part < part_colours.size(); ++part) {
    parts.push_back({table.rows[0][part + 1], part_colours[part]});
  }
  std::vector<Bar> bars;
  for (const Outcome& outcome : study.outcomes) {
    if (outcome.requests.empty()) continue;
    Bar bar{outcome.policy, {outcome.total.hit_rate()}};
    for (const MissCause cause : simulated_miss_causes) bar.shares.push_back(missed_share(outcome, cause));
    bars.push_back(std::move(bar));
  }
  return share_plot("Hits, and misses by cause", parts, bars);
}

std::string ttft_spread_plot(const Study& study) {
  std::vector<Series> series = policy_series(study);
  for (std::size_t index = 0; index < series.size(); ++index) {
    const std::vector<double> ttfts = sorted_times_s(study.outcomes[index], &Served::ttft_s);
    for (int rank = 1; rank <= 100 && !ttfts.empty(); ++rank) {
      series[index].points.emplace_back(quantile(ttfts, rank / 100.0), rank);
    }
  }
  return line_plot("Time to the first token", {"TTFT (s)", true}, {"Requests at or below (%)"}, series);
}

/// The mean of one of the requests' times, against the minute of their arrival.
std::vector<std::pair<double, double>> course_of(std::span<const Served> requests, double Served::* time) {
  constexpr std::size_t point_count = 30;
  std::vector<std::pair<double, double>> points;
  const std::size_t slice = requests.size() / point_count + 1;
  for (std::size_t begin = 0; begin < requests.size(); begin += slice) {
    const auto part = requests.subspan(begin, std::min(slice, requests.size() - begin));
    double mean_s = 0;
    for (const Served& request : part) mean_s += request.*time / static_cast<double>(part.size());
    points.emplace_back(part[part.size() / 2].arrival_s / 60, mean_s);
  }
  return points;
}

std::string ttft_course_plot(const Study& study) {
  std::vector<Series> series = policy_series(study);
  for (std::size_t index = 0; index < study.outcomes.size(); ++index) {
    const Outcome& outcome = study.outcomes[index];
    series[index].points = course_of(outcome.requests, &Served::ttft_s);
    if (figures_of(outcome).wait_mean_s > 0) {
      series.push_back(
          {"wait at the router under " + outcome.policy, grey, true, course_of(outcome.requests, &Served::wait_s)});
    }
  }
  return line_plot("TTFT over the run", {"Minutes"}, {"Mean TTFT (s)"}, series);
}

std::string session_plot(const Study& study) {
  Series served = policy_series(study).front();
  Series unhindered{"at the pace of an idle fleet", grey, true};
  for (const SessionPoint& point : study.capacity.tried) {
    served.points.emplace_back(point.sessions, point.figures.requests_per_s);
    if (point.pace > 0) unhindered.points.emplace_back(point.sessions, point.figures.requests_per_s / point.pace);
  }
  return line_plot("Throughput against sessions", {"Sessions"}, {"Requests a second"}, {served, unhindered});
}

std::string balance_plot(const Study& study) {
  std::vector<Series> series = policy_series(study);
  for (std::size_t index = 0; index < series.size(); ++index) {
    std::vector<Traffic> workers = study.outcomes[index].workers;
    std::ranges::sort(workers, std::greater(), &Traffic::requests);
    for (std::size_t rank = 0; rank < workers.size(); ++rank) {
      const auto requests = static_cast<double>(workers[rank].requests);
      series[index].points.insert(series[index].points.end(), {{rank, requests}, {rank + 1, requests}});
    }
  }
  return line_plot("Requests of each worker", {"Workers, busiest first"}, {"Requests"}, series);
}

std::string sweep_plot(const Study& study) {
  std::map<std::uint64_t, Series> by_host;
  Axis workers{"Workers"};
  std::vector<double> ttfts;
  for (const SweepPoint& point : study.sweep) {
    if (workers.marks.empty() || workers.marks.back() < point.workers) workers.marks.push_back(point.workers);
    if (point.figures.requests_per_s == 0) continue;
    ttfts.push_back(point.figures.ttft_p99_s);
    by_host[point.host_cache_tokens].points.emplace_back(point.workers, point.figures.ttft_p99_s);
  }
  if (ttfts.empty()) return {};
  std::vector<Series> series;
  for (auto& [tokens, line] : by_host) {
    series.push_back(
        {fmt::format("{} host tokens", tokens), colours[series.size() % colours.size()], false, line.points});
  }
  if (const double target_s = study.plan.ttft_target_s; target_s > 0) {
    series.push_back(
        {"target", grey, true, {{study.sweep.front().workers, target_s}, {study.sweep.back().workers, target_s}}});
  }
  const bool far_apart = std::ranges::max(ttfts) > 10 * std::ranges::min(ttfts);
  return line_plot("p99 TTFT against workers", workers, {"p99 TTFT (s)", far_apart}, series);
}

std::string plots_of(const Study& study) {
  if (ranking(study).empty()) return {};
  return cache_size_plot(study) + miss_plot(study) + (study.capacity.tried.empty() ? "" : session_plot(study)) +
         ttft_spread_plot(study) + ttft_course_plot(study) + balance_plot(study) + sweep_plot(study);
}

}  // namespace

std::string html_report(const Study& study) {
  const Settings& settings = study.plan.settings;
  std::string details = html_of(miss_table(study));
  for (const Table& table : sizing_tables(study)) details += html_of(table);
  const std::string model = fmt::format(
      "A step takes {} ms, plus {} ms for each decoding request, plus up to {} prefill tokens at {} a second. Cache "
      "events reach the router after {} ms.",
      settings.step_ms, settings.decode_ms, settings.step_prefill_tokens, settings.prefill_rate,
      settings.event_delay_ms);
  return fmt::format(R"(<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<link rel="icon" href="data:,">
<title>kvatlas simulation of {0}</title>
<style>{1}</style>
<h1>Simulation of {0}</h1>
{2}<p>{3} {4}</p>
{5}<div class="plots">{6}</div>
{7}</html>
)",
                     escape_html(study.title), style, answers_of(study) + warnings_of(study), setting_of(study), model,
                     html_of(policy_table(study)), plots_of(study), details + terms_of(study));
}

}  // namespace kvatlas::sim
