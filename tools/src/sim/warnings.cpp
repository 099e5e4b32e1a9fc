// Finds the reasons why a trace, or the way in which it was run, may not answer the questions of a study.

#include <fmt/core.h>

#include <algorithm>

#include "wording.hpp"

namespace kvatlas::sim {
namespace {

using Warnings = std::vector<std::string>;

constexpr std::size_t enough_requests = 100;
/// A loss of this share of the hit rate, or of the requests, is worth a warning.
constexpr double notable_share = 0.05;

void examine_trace(const Study& study, Warnings& found) {
  const TraceSummary& trace = study.trace;
  const std::uint32_t block_size = study.plan.settings.block_size;
  const std::uint32_t unit = std::max(trace.id_tokens, block_size);
  // A hit loses half a unit on average. With the engine's own block size, that loss is real.
  const bool is_real = unit <= 64 || (trace.dialect == "kvatlas" && unit == trace.id_tokens);
  if (!is_real && unit / 2.0 > notable_share * trace.mean_prompt_tokens) {
    found.push_back(fmt::format(
        "Prompts have {:.0f} tokens on average, but {} only in steps of {}. An engine with smaller blocks may hit much "
        "more.",
        trace.mean_prompt_tokens,
        block_size > trace.id_tokens ? "--block-size lets them hit" : "the trace shows shared prefixes", unit));
  }
  if (2 * trace.replies < trace.requests) {
    found.emplace_back(
        "Most replies have at most one token. If the real ones are longer, latencies here are too low and the fleet "
        "looks larger than it is.");
  }
  if (trace.delays_include_replies && (study.plan.settings.sessions > 0 || !study.capacity.tried.empty())) {
    found.emplace_back(
        "The trace does not say when replies ended, so the whole time between two turns counts as a pause. Real "
        "sessions are busier, and the fleet holds fewer of them.");
  }
}

void examine_arrivals(const Study& study, Warnings& found) {
  const Settings& settings = study.plan.settings;
  const TraceSummary& trace = study.trace;
  if (settings.sessions == 0) {
    if (settings.in_flight == 0 && trace.span_s == 0 && trace.sessions > 1) {
      found.push_back(
          fmt::format("The trace gives no arrival times that differ, so all its {} start at once. Use --sessions or "
                      "--in-flight for "
                      "a steady load.",
                      counted(trace.sessions, trace.conversations > 0 ? "session" : "request")));
    }
    return;
  }
  if (trace.conversations == 0) {
    found.emplace_back("The trace marks no later turns, so each session is one request, and none ever pauses.");
  }
  if (!settings.duration) {
    found.emplace_back(
        "Without --duration the run goes on until the last session ends, so it includes a time with fewer sessions.");
  } else if (*settings.duration < 2 * ramp_up) {
    found.push_back(fmt::format("Sessions take {:.0f} s to start, which is most of this run. Raise --duration.",
                                to_seconds(ramp_up)));
  }
}

/// Whether the last requests waited much longer for their first token than those of the first half.
bool falls_behind(const Outcome& outcome) {
  const auto mean_ttft_s = [](std::span<const Served> requests) {
    double sum = 0;
    for (const Served& request : requests) sum += request.ttft_s;
    return sum / static_cast<double>(requests.size());
  };
  const std::span all(outcome.requests);
  return mean_ttft_s(all.last(all.size() / 10)) > std::max(10.0, 3 * mean_ttft_s(all.first(all.size() / 2)));
}

void examine_outcome(const Study& study, const Outcome& outcome, Warnings& found) {
  const Settings& settings = study.plan.settings;
  const std::size_t finished = outcome.requests.size();
  if (finished < enough_requests) {
    found.push_back(fmt::format("Only {} finished, which is too few to rely on.", counted(finished, "request")));
  } else if (settings.sessions == 0 && settings.in_flight == 0 && study.trace.span_s > 0 && falls_behind(outcome)) {
    found.emplace_back(
        "The fleet falls behind even with the best policy, so latencies depend on the trace's length. Add workers or "
        "lower --speed, and check that the timestamps are milliseconds.");
  }
  if (static_cast<double>(outcome.unfinished) > notable_share * static_cast<double>(finished)) {
    found.push_back(fmt::format("The run ended with {} unfinished under {}. Latencies leave those out.",
                                counted(outcome.unfinished, "request"), outcome.policy));
  }
  const std::uint64_t stored = outcome.total.prompt_tokens - outcome.total.cached_tokens;
  const std::uint64_t room = settings.largest_tier_tokens() * settings.workers;
  if (missed_share(outcome, MissCause::never_seen) > 0.99) {
    found.emplace_back("The prompts share next to nothing, so the trace says nothing about caching.");
  } else if (stored < room && missed_share(outcome, MissCause::evicted) == 0) {
    found.push_back(fmt::format(
        "The run fills only {} of the caches, so it cannot show what longer traffic would lose to evictions.",
        percent(static_cast<double>(stored) / static_cast<double>(room))));
  }
}

}  // namespace

std::vector<std::string> warnings(const Study& study) {
  Warnings found = study.trace.assumptions;
  examine_trace(study, found);
  examine_arrivals(study, found);
  if (const std::vector<std::size_t> ranks = ranking(study); ranks.empty()) {
    found.emplace_back("No request finished before the run ended. Raise --duration.");
  } else {
    examine_outcome(study, study.outcomes[ranks.front()], found);
  }
  return found;
}

}  // namespace kvatlas::sim
