#include "tools/demo/demo.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <fstream>

#include "base/json.hpp"
#include "base/log.hpp"
#include "base/stop_signal.hpp"
#include "base/table.hpp"
#include "tools/workload/generate.hpp"
#include "traffic.hpp"

namespace kvatlas::demo {
namespace {

constexpr std::size_t checked_requests = 200;

struct Results {
  Tally round_robin;
  Tally prefix_aware;
  Traffic check;
};

Trace workload(const DemoOptions& options) {
  Trace trace = options.trace.empty() ? generate_trace({.requests = 3000,
                                                        .requests_per_s = 8,
                                                        .system_tokens = 512,
                                                        .turns = 4,
                                                        .pause_s = 60,
                                                        .first_turn_tokens = 8000})
                                      : read_trace(options.trace);
  const std::uint64_t room = options.cluster.cache_tokens - options.cluster.cache_tokens % options.cluster.block_size;
  const std::size_t too_long = std::erase_if(trace, [&](const TraceRequest& request) {
    return request.input_length + std::max(request.output_length, 1U) > room;
  });
  if (trace.empty()) throw std::invalid_argument("--cache-tokens: no request fits in a cache of this size");
  if (too_long) log::warn("{} requests do not fit in a worker's cache and are left out", too_long);
  return trace;
}

Results measure(const DemoOptions& options, const Trace& trace) {
  Results results;
  const auto send = [&](Cluster& cluster, std::string_view manner) {
    log::info("sending {} requests {}; the dashboard is at {}/", trace.size(), manner, cluster.router().origin);
    return send_trace(cluster, trace, options.in_flight);
  };
  log::info("starting nats-server, the router and {} mock engines", options.cluster.workers);
  {
    Cluster cluster(options.cluster, PolicyKind::round_robin, "");
    results.round_robin = send(cluster, "round robin");
  }
  Cluster cluster(options.cluster, PolicyKind::standard, options.trace_out);
  results.prefix_aware = send(cluster, "by prefix, to empty caches");
  results.check =
      check_index(cluster, std::span(trace).last(std::min(checked_requests, trace.size())), options.cluster.block_size);
  return results;
}

nlohmann::ordered_json json_of(const Tally& tally) {
  return {{"hit_rate", tally.traffic.hit_rate()},         {"prediction_accuracy", tally.traffic.accuracy()},
          {"prompt_tokens", tally.traffic.prompt_tokens}, {"cached_tokens", tally.traffic.cached_tokens},
          {"worker_requests", tally.worker_requests},     {"seconds", std::round(tally.seconds * 1000) / 1000}};
}

void print_json(const DemoOptions& options, const Results& results) {
  const nlohmann::ordered_json report{
      {"requests", results.prefix_aware.traffic.requests},
      {"workers", options.cluster.workers},
      {"cache_tokens", options.cluster.cache_tokens},
      {"block_size", options.cluster.block_size},
      {"in_flight", options.in_flight},
      {"policies", {{"round-robin", json_of(results.round_robin)}, {"default", json_of(results.prefix_aware)}}},
      {"index_check", {{"requests", results.check.requests}, {"predicted", results.check.exact_predictions}}}};
  fmt::print("{}\n", report.dump());
}

std::vector<std::string> row_of(const char* name, const Tally& tally) {
  const auto [least, most] = std::ranges::minmax(tally.worker_requests);
  const double percent = 100 / static_cast<double>(tally.traffic.requests);
  // Rounded down, so that 100% means every request.
  const double predicted = std::floor(tally.traffic.accuracy() * 10000) / 100;
  return {name, fmt::format("{:.1f}%", 100 * tally.traffic.hit_rate()), fmt::format("{:.2f}%", predicted),
          fmt::format("{:.1f}% to {:.1f}%", static_cast<double>(least) * percent, static_cast<double>(most) * percent),
          fmt::format("{:.1f} s", tally.seconds)};
}

void print_text(const DemoOptions& options, const Results& results) {
  fmt::print("{} requests, {} in flight, on {} workers with caches of {} tokens\n\n{}\n",
             results.prefix_aware.traffic.requests, options.in_flight, options.cluster.workers,
             options.cluster.cache_tokens,
             format_table({{"Routing", "Hit rate", "Hits predicted", "Requests a worker", "Took"},
                           row_of("round robin", results.round_robin),
                           row_of("prefix-aware", results.prefix_aware)}));
  if (const double baseline = results.round_robin.traffic.hit_rate(); baseline > 0) {
    fmt::print("Prefix-aware routing hit {:.1f} times as much, by the engines' own count.\n",
               results.prefix_aware.traffic.hit_rate() / baseline);
  }
  fmt::print("Once events had arrived, the index predicted the engine's hit for {} of {} further requests.\n",
             results.check.exact_predictions, results.check.requests);
}

}  // namespace

void run_demo(const DemoOptions& options) {
  const Trace trace = workload(options);
  // The router appends to its trace.
  if (!options.trace_out.empty() && !std::ofstream(options.trace_out)) {
    throw std::system_error(errno, std::generic_category(), "cannot write the trace " + options.trace_out);
  }
  catch_stop_signals();
  (options.json ? print_json : print_text)(options, measure(options, trace));
}

}  // namespace kvatlas::demo
