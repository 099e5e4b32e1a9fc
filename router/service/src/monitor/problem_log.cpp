#include "problem_log.hpp"

#include "base/log.hpp"
#include "service/workers/worker_spec.hpp"

namespace kvatlas {
namespace {

/// A worker that is just connecting shows a problem for a moment, which is not worth a line.
constexpr unsigned looks_before_logging = 2;
/// A fault reaches its workers one after another. Those that follow the first within this time get no warning each.
constexpr Duration same_fault_within = std::chrono::seconds(30);

/// The places that share a line.
struct Places {
  std::string first;
  std::size_t count = 0;

  void add(const std::string& place) {
    if (count++ == 0) first = place;
  }
  std::string text() const { return count > 1 ? fmt::format("{} and {} more", first, count - 1) : first; }
};

}  // namespace

void ProblemLog::look(const Report& report) {
  std::map<std::string_view, Looks> looks;
  std::map<std::string_view, std::pair<const Problem*, Places>> begun;
  std::set<std::string_view> lasting;
  const auto note = [&](const std::string& place, const Problem& problem) {
    if (problem.notice) return;
    const unsigned count = std::min(looks_[problem.code][place], looks_before_logging) + 1;
    if (!looks[problem.code].emplace(place, count).second) return;
    if (count > looks_before_logging) lasting.insert(problem.code);
    if (count == looks_before_logging)
      begun.try_emplace(problem.code, &problem, Places{}).first->second.second.add(place);
  };
  for (const Problem& problem : report.problems) note("service", problem);
  for (const SourceReport& source : report.sources) {
    for (const Problem& problem : source.problems) note(describe(source.key()), problem);
  }

  for (const auto& [code, news] : begun) {
    const auto& [problem, places] = news;
    if (lasting.contains(code) && report.now - last_warned_[code] < same_fault_within) {
      log::info("also {}: {} [{}]", places.text(), problem->cause, code);
    } else {
      log::warn("{}: {} [{}]. {}", places.text(), problem->cause, code, problem->remedy);
      last_warned_[code] = report.now;
    }
  }
  for (const auto& [code, before] : looks_) {
    Places ended;
    for (const auto& [place, count] : before) {
      if (count >= looks_before_logging && !looks[code].contains(place)) ended.add(place);
    }
    if (ended.count > 0) log::info("{}: [{}] has ended", ended.text(), code);
  }
  looks_ = std::move(looks);
}

}  // namespace kvatlas
