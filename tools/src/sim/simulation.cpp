#include "tools/sim/simulation.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "arrivals.hpp"
#include "engine.hpp"
#include "peer_rule.hpp"
#include "routers.hpp"

namespace kvatlas::sim {
namespace {

constexpr std::string_view smg = "smg";
constexpr std::string_view llm_d = "llm-d";

double seconds(Time time) { return to_seconds(time.time_since_epoch()); }

std::uint64_t tokens_to_hold(const TraceRequest& request, const Settings& settings) {
  return request.input_length + request.output_length + settings.block_size;
}

/// The size of a cache that could take all of a run. With --sessions there is none, because the trace may be repeated.
std::uint64_t tokens_to_hold(const Trace& trace, const Settings& settings) {
  if (settings.sessions > 0) return UINT64_MAX;
  std::uint64_t tokens = 0;
  for (const TraceRequest& request : trace) tokens += tokens_to_hold(request, settings);
  return tokens;
}

/// A cache that can take the whole run behaves as any larger one does. Only the peers' rules, which ask how full it is,
/// need its true size.
Settings without_spare_cache(const Trace& trace, Settings settings) {
  const std::uint64_t enough = tokens_to_hold(trace, settings);
  settings.cache_tokens = std::min(settings.cache_tokens, enough);
  settings.host_cache_tokens = std::min(settings.host_cache_tokens, enough);
  return settings;
}

/// Null for the router's own policies.
std::unique_ptr<PeerRule> peer_rule(const Trace& trace, const Settings& settings, std::string_view policy) {
  if (policy == smg) return make_smg_rule(settings, tokens_to_hold(trace, settings));
  return policy == llm_d ? make_llm_d_rule(settings, tokens_to_hold(trace, settings)) : nullptr;
}

class Simulation final : Engine::Listener {
 public:
  Simulation(const Trace& trace, const Settings& settings, const std::string& policy)
      : trace_(trace),
        settings_(without_spare_cache(trace, settings)),
        arrivals_(trace, settings_),
        peer_(peer_rule(trace, settings, policy)),
        routers_(settings_, peer_ ? PolicyKind::least_loaded : parse_policy(policy)) {
    outcome_.policy = policy;
    for (std::size_t worker = 0; worker < settings.workers; ++worker) {
      engines_.emplace_back(settings_, worker, static_cast<Listener&>(*this));
    }
  }

  Outcome run() {
    const Time end = settings_.duration ? Time(*settings_.duration) : Time::max();
    for (;;) {
      const Time engine_due = agenda_.empty() ? Time::max() : agenda_.begin()->first;
      const Time arrival_due = arrivals_.due().value_or(Time::max());
      const Time next = std::min({engine_due, arrival_due, routers_.due().value_or(Time::max())});
      if (next >= end) {
        outcome_.duration_s = seconds(next == Time::max() ? now_ : end);
        break;
      }
      now_ = next;
      if (peer_) peer_->poll(engines_, now_);
      if (next == engine_due) {
        drive(agenda_.begin()->second, [](Engine& engine) { engine.advance(); });
      } else if (next == arrival_due) {
        arrive(arrivals_.take());
      } else {
        routers_.advance(now_);
      }
    }
    routers_.add_figures(outcome_);
    std::ranges::stable_sort(outcome_.requests, {},
                             [](const Served& served) { return std::pair(served.arrival_s, served.request.index); });
    outcome_.unfinished = open_.size();
    for (const auto& [id, open] : open_) outcome_.unfinished_s += outcome_.duration_s - open.served.arrival_s;
    return std::move(outcome_);
  }

 private:
  struct Open {
    Served served;
    std::size_t worker = 0;
    Reservation reservation;
  };

  void arrive(const Arrival& arrival) {
    const TraceRequest& request = trace_[arrival.index];
    const std::size_t id = arrived_++;
    open_.emplace(id, Open{{.request = arrival, .arrival_s = seconds(now_), .output_tokens = request.output_length}});
    Work work{id, arrivals_.hashes_of(arrival), request.input_length, request.output_length};
    auto send = [this, work](Routed routed) mutable {
      Open& open = open_.at(work.id);
      open.worker = routed.decision.candidate;
      open.reservation = std::move(routed.reservation);
      open.served.wait_s = seconds(now_) - open.served.arrival_s;
      drive(open.worker, [&](Engine& engine) { engine.submit(std::move(work), now_); });
    };
    if (peer_) {
      const std::size_t worker = peer_->route(work.hashes, work.input_tokens);
      send(routers_.route_to(worker, std::move(work.hashes), work.input_tokens, now_));
    } else {
      routers_.route(std::move(work.hashes), work.input_tokens, now_, std::move(send));
    }
  }

  void drive(std::size_t worker, const auto& change) {
    Engine& engine = engines_[worker];
    if (engine.due()) agenda_.erase({*engine.due(), worker});
    change(engine);
    if (engine.due()) agenda_.emplace(*engine.due(), worker);
  }

  void first_token(std::size_t id) override {
    Open& open = open_.at(id);
    if (!settings_.no_stream) open.reservation.prefill_complete(now_);
    open.served.ttft_s = seconds(now_) - open.served.arrival_s;
  }

  void finished(std::size_t id, std::uint32_t cached_tokens) override {
    Open open = std::move(open_.extract(id).mapped());
    open.reservation.finish(now_, {.cached_tokens = cached_tokens});
    open.served.latency_s = seconds(now_) - open.served.arrival_s;
    outcome_.requests.push_back(open.served);
    if (peer_) peer_->finished(open.worker);
    arrivals_.finished(open.served.request, now_);
  }

  void announced(std::size_t worker, EventBatch events) override { routers_.announce(worker, std::move(events), now_); }

  const Trace& trace_;
  const Settings settings_;
  Arrivals arrivals_;
  const std::unique_ptr<PeerRule> peer_;
  Routers routers_;
  std::deque<Engine> engines_;

  Time now_;
  /// When each busy engine is due.
  std::set<std::pair<Time, std::size_t>> agenda_;
  std::size_t arrived_ = 0;
  std::unordered_map<std::size_t, Open> open_;
  Outcome outcome_;
};

}  // namespace

Duration from_ms(double milliseconds) {
  return std::chrono::round<Duration>(std::chrono::duration<double, std::milli>(milliseconds));
}

void validate(const Settings& settings) {
  const auto check_size = [&](const char* flag, std::uint64_t tokens) {
    const std::uint64_t blocks = tokens / settings.block_size;
    if (blocks == 0) {
      throw std::invalid_argument(
          fmt::format("{}: {} tokens are less than one block of {}; raise it or lower --block-size", flag, tokens,
                      settings.block_size));
    }
  };
  check_size("--cache-tokens", settings.cache_tokens);
  if (settings.host_cache_tokens) check_size("--host-cache-tokens", settings.host_cache_tokens);
}

std::uint64_t cache_blocks(const Trace& trace, const Settings& settings) {
  const Settings needed = without_spare_cache(trace, settings);
  return (needed.cache_tokens + needed.host_cache_tokens) / settings.block_size * settings.workers;
}

std::vector<std::string> simulated_policies() {
  std::vector<std::string> names = policy_names();
  names.emplace_back(smg);
  names.emplace_back(llm_d);
  return names;
}

Outcome simulate(const Trace& trace, const Settings& settings, const std::string& policy) {
  validate(settings);
  if (const std::uint64_t blocks = cache_blocks(trace, settings); blocks > max_cache_blocks) {
    throw std::invalid_argument(fmt::format("{} workers of {} blocks pass the limit of {} blocks; raise --block-size",
                                            settings.workers, blocks / settings.workers, max_cache_blocks));
  }
  return Simulation(trace, settings, policy).run();
}

double pooled_hit_rate(const Trace& trace, const Settings& settings, const Outcome& outcome) {
  std::uint64_t enough = settings.block_size;
  for (const Served& served : outcome.requests) enough += tokens_to_hold(trace[served.request.index], settings);
  const std::uint64_t tokens =
      std::min({settings.largest_tier_tokens() * settings.workers, enough, max_cache_blocks * settings.block_size});
  BlockManager cache(bookkeeping_options(settings.block_size, tokens, nullptr));
  const Arrivals arrivals(trace, settings);
  Traffic traffic;
  for (const Served& served : outcome.requests) {
    const std::uint32_t length = trace[served.request.index].input_length;
    traffic.prompt_tokens += length;
    traffic.cached_tokens += serve_at_once(cache, arrivals.hashes_of(served.request), length);
  }
  return traffic.hit_rate();
}

}  // namespace kvatlas::sim
