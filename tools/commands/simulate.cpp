#include <fmt/core.h>
#include <kvatlas/events/hashing.hpp>

#include <algorithm>
#include <charconv>
#include <filesystem>
#include <fstream>

#include "tools/cli/command.hpp"
#include "tools/sim/report.hpp"
#include "tools/workload/generate.hpp"

namespace kvatlas {
namespace {

constexpr std::uint32_t max_workers = 4096;
constexpr double max_duration_s = 30 * 24 * 3600;
constexpr std::uint64_t max_cache_tokens = std::uint64_t{1} << 44;

struct SimulateOptions {
  sim::Settings settings;
  std::string trace;
  std::string workload;
  /// 0 leaves the choice to the simulator.
  std::uint32_t block_size = 0;
  std::vector<std::string> policies = sim::simulated_policies();
  std::vector<std::string> worker_speeds;
  std::vector<std::string> sweep_workers;
  std::vector<std::string> sweep_host_cache_tokens;
  std::chrono::milliseconds duration{};
  std::chrono::milliseconds drain_at{};
  std::chrono::milliseconds ttft_target{};
  bool json = false;
  std::string html;
};

template <typename Number>
std::vector<Number> numbers(const char* flag, const std::vector<std::string>& words, Number least, Number most) {
  std::vector<Number> values;
  for (const std::string& word : words) {
    Number value{};
    const auto [rest, error] = std::from_chars(word.data(), word.data() + word.size(), value);
    if (error != std::errc() || *rest != '\0' || !(value >= least && value <= most)) {
      throw std::invalid_argument(fmt::format("{}: \"{}\" is not a number from {} to {}", flag, word, least, most));
    }
    values.push_back(value);
  }
  return values;
}

void add_sweep(const SimulateOptions& options, sim::Plan& plan) {
  const sim::Settings& settings = plan.settings;
  auto workers = numbers<std::uint32_t>("--sweep-workers", options.sweep_workers, 1, max_workers);
  auto host = numbers<std::uint64_t>("--sweep-host-cache-tokens", options.sweep_host_cache_tokens, 0, max_cache_tokens);
  plan.ttft_target_s = to_seconds(options.ttft_target);
  if (workers.empty() && host.empty()) {
    if (plan.ttft_target_s == 0) return;
    for (const std::uint32_t quarters : {2, 3, 4, 6, 8}) workers.push_back((settings.workers * quarters + 3) / 4);
    host = {0, 2 * settings.cache_tokens, 4 * settings.cache_tokens};
  }
  plan.sweep_workers = workers.empty() ? std::vector{settings.workers} : workers;
  plan.sweep_host_cache_tokens = host.empty() ? std::vector{settings.host_cache_tokens} : host;
}

sim::Plan plan_of(const SimulateOptions& options) {
  if (options.trace.empty() == options.workload.empty()) {
    throw std::invalid_argument("give either --trace FILE or --workload NAME");
  }
  if (options.settings.sessions > 0 && options.settings.in_flight > 0) {
    throw std::invalid_argument("give --sessions or --in-flight, not both");
  }
  const bool has_page = !options.html.empty();
  sim::Plan plan{.settings = options.settings, .advice = has_page || !options.json, .cache_curves = has_page};
  for (const std::string& policy : options.policies) {
    if (std::ranges::find(plan.policies, policy) == plan.policies.end()) plan.policies.push_back(policy);
  }
  if (plan.policies.empty()) throw std::invalid_argument("--policy: name at least one policy");
  if (!options.worker_speeds.empty()) {
    plan.settings.worker_speeds = numbers("--worker-speeds", options.worker_speeds, 0.01, 100.0);
  }
  if (options.duration.count() > 0) plan.settings.duration = options.duration;
  if (options.drain_at.count() > 0) plan.settings.drain_at = options.drain_at;
  add_sweep(options, plan);
  return plan;
}

TraceFile trace_of(const SimulateOptions& options) {
  if (!options.trace.empty()) return read_trace_file(options.trace);
  WorkloadShape shape = named_workload(options.workload, options.settings.workers);
  shape.seed = options.settings.seed;
  return {generate_trace(shape)};
}

int run(const SimulateOptions& options) {
  sim::Plan plan = plan_of(options);
  const TraceFile trace = trace_of(options);
  plan.settings.block_size =
      options.block_size > 0 ? options.block_size : sim::suitable_block_size(trace.requests, plan.settings);
  const std::string title = options.trace.empty() ? fmt::format("the {} workload", options.workload)
                                                  : std::filesystem::path(options.trace).filename().string();
  const sim::Study study = sim::run_study(trace, title, plan);
  fmt::print("{}", options.json ? sim::json_report(study) : sim::text_report(study));
  if (!options.html.empty()) {
    std::ofstream page(options.html);
    if (!(page << sim::html_report(study) << std::flush)) {
      throw std::system_error(errno, std::generic_category(), "cannot write the report " + options.html);
    }
  }
  return 0;
}

void declare(cli::Command& command) {
  auto& options = command.state<SimulateOptions>();
  sim::Settings& settings = options.settings;
  command.heading("Traffic");
  command.option(
      "--trace", options.trace, "FILE",
      "A trace of kvatlas, Mooncake, AIPerf, Dynamo or Qwen-Bailian, plain or compressed; - is standard input");
  command.option("--workload", options.workload, "NAME", "A generated workload instead").choices(workload_names());
  command.option("--speed", settings.speed, "X", "Let the requests arrive this many times as fast").range(0.05, 1e6);
  command.option("--in-flight", settings.in_flight, "N", "Ignore the timestamps and keep this many requests in flight");
  command.option("--sessions", settings.sessions, "N", "Ignore the timestamps and keep this many sessions running")
      .range(0, sim::max_sessions);
  command.option("--duration", options.duration, "TIME", "Stop the run after this much simulated time")
      .range(0.001, max_duration_s);
  command.flag("--no-stream", settings.no_stream, "Replies are not streamed, so the router sees no first token");
  command.option("--seed", settings.seed, "N", "For the generated workload and for breaking ties");

  command.heading("Fleet");
  command.option("--workers", settings.workers, "N", "How many workers there are").range(1, max_workers);
  command.option("--cache-tokens", settings.cache_tokens, "N", "Each worker's device cache").range(1, max_cache_tokens);
  command.option("--host-cache-tokens", settings.host_cache_tokens, "N", "Each worker's cache in host memory")
      .range(0, max_cache_tokens);
  command.option("--block-size", options.block_size, "N", "Tokens in a block; by default what suits the trace")
      .range(1, max_block_size);
  command.option("--policy", options.policies, "NAME,...", "The policies to compare")
      .comma_separated()
      .choices(sim::simulated_policies());

  command.option("--replicas", settings.replicas, "N", "How many routers share the requests").range(1, 64);
  command.flag("--no-queue", settings.no_queue, "Send every request at once, also under the default policy");
  command.option("--queue-timeout", settings.queue_timeout, "TIME", "The longest that a request waits at the router");

  command.option("--drain-at", options.drain_at, "TIME",
                 "Drain and stop the first worker after this much simulated time");

  command.heading("Timing");
  command.option("--prefill-rate", settings.prefill_rate, "N", "Prompt tokens a worker computes in a second").range(1);
  command.option("--step-ms", settings.step_ms, "MS", "The fixed time of a step").range(0, 1e4);
  command.option("--decode-ms", settings.decode_ms, "MS", "What each decoding request adds to a step").range(0, 1e3);
  command.option("--step-prefill-tokens", settings.step_prefill_tokens, "N", "The most prompt tokens in a step")
      .range(1);
  command.option("--host-load-rate", settings.host_load_rate, "N", "Tokens loaded from host memory in a second")
      .range(1);
  command.option("--fetch-rate", settings.fetch_rate, "N", "Tokens fetched from a peer in a second; 0 for no peers")
      .range(0, 1e12);
  command.option("--event-delay-ms", settings.event_delay_ms, "MS", "How late cache events reach the router")
      .range(0, 1e9);
  command.option("--worker-speeds", options.worker_speeds, "X,...", "Unequal workers: their speeds, repeated as needed")
      .comma_separated();

  command.heading("Sizing, with the first policy");
  command.option("--ttft-target", options.ttft_target, "TIME", "Find the smallest fleet whose p99 TTFT is within this");
  command.option("--sweep-workers", options.sweep_workers, "N,...", "The worker counts to try").comma_separated();
  command.option("--sweep-host-cache-tokens", options.sweep_host_cache_tokens, "N,...", "The host caches to try")
      .comma_separated();

  command.heading("Output");
  command.flag("--json", options.json, "Print one JSON object, and skip the search for more cache and sessions");
  command.option("--html", options.html, "FILE", "Also write a self-contained report with plots");
  command.footer(
      "Examples:\n"
      "  kvatlas simulate --trace traffic.jsonl --workers 8 --cache-tokens 1048576 --html report.html\n"
      "  kvatlas simulate --trace agents.jsonl --sessions 200 --duration 40m\n"
      "  kvatlas simulate --workload chat --policy default --ttft-target 4s --sweep-workers 4,6,8");
  command.run([&options] { return run(options); });
}

const cli::Registration registration("simulate", "Compare routing policies on a trace, in virtual time", declare);

}  // namespace
}  // namespace kvatlas
