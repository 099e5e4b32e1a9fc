// The traffic that the comparisons play, and the fleet that serves it.
#pragma once

#include <algorithm>
#include <map>
#include <stdexcept>

#include "tools/opstream/op_stream.hpp"
#include "tools/workload/generate.hpp"

namespace kvatlas::bench {

struct Workload {
  Trace trace;
  FleetShape fleet;
};

/// Puts the turns of sessions in the order in which they come if this many sessions run at once.
inline Trace run_at_once(Trace trace, std::size_t at_once) {
  constexpr double reply_ms = 5000;
  std::map<std::uint64_t, std::size_t> seats;
  std::vector<double> free_from_ms(at_once);
  std::ranges::stable_sort(trace, {}, &TraceRequest::session);
  for (TraceRequest& request : trace) {
    const auto earliest = static_cast<std::size_t>(std::ranges::min_element(free_from_ms) - free_from_ms.begin());
    double& clock_ms = free_from_ms[seats.try_emplace(request.session, earliest).first->second];
    request.timestamp_ms = clock_ms += reply_ms + request.delay_ms.value_or(0);
  }
  put_in_order(trace);
  return trace;
}

/// `file` is a trace to play in place of generated traffic, or empty. `share` scales the requests and the caches alike.
inline Workload load_workload(std::string_view name, const std::string& file, std::uint32_t block_size, double share) {
  WorkloadShape traffic = named_workload("chat", 64);
  traffic.requests = 12'000;
  FleetShape fleet{.block_size = block_size, .prefix_aware = name != "chat-random"};
  double cache_tokens = share * (1 << 20);
  if (name == "agents") {
    // The rate is so low that each generated session is whole.
    traffic = {.requests = 8000,
               .requests_per_s = 0.01,
               .system_prompts = 1,
               .system_tokens = 8192,
               .turns = 100,
               .pause_s = 20,
               .first_turn_tokens = 40'000,
               .later_turn_tokens = 1500,
               .output_tokens = 400};
    fleet.workers = 16;
    cache_tokens = std::max(cache_tokens, double{1 << 17});
  } else if (name == "branching") {
    traffic = {.requests = 240'000,
               .requests_per_s = 400,
               .system_prompts = 200,
               .system_tokens = 256,
               .turns = 4,
               .first_turn_tokens = 200,
               .later_turn_tokens = 60,
               .output_tokens = 100,
               .id_tokens = 16};
    cache_tokens /= 2;
  } else if (name == "filling") {
    cache_tokens = 1 << 30;
  } else if (name != "chat" && name != "chat-random") {
    throw std::invalid_argument("the workloads are chat, chat-random, agents, branching and filling");
  }
  fleet.cache_blocks = static_cast<std::uint32_t>(cache_tokens / block_size);
  traffic.requests = static_cast<std::size_t>(share * static_cast<double>(traffic.requests));

  Trace trace = file.empty() ? generate_trace(traffic) : read_trace(file);
  if (name == "agents") {
    constexpr double tokens_for_a_session = 170'000;
    trace =
        run_at_once(std::move(trace), static_cast<std::size_t>(fleet.workers * cache_tokens / tokens_for_a_session));
  }
  trace.resize(std::min(trace.size(), traffic.requests));
  return {std::move(trace), fleet};
}

}  // namespace kvatlas::bench
