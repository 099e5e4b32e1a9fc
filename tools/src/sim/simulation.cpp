#include "tools/sim/simulation.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "arrivals.hpp"
#include "engine.hpp"
#include "routers.hpp"

namespace kvatlas::sim {
namespace {

/// About 10 GB of bookkeeping.
constexpr std::uint64_t max_blocks = std::uint64_t{1} << 26;

double seconds(Time time) { return to_seconds(time.time_since_epoch()); }

std::uint64_t tokens_to_hold(const Trace& trace, std::uint32_t block_size) {
  std::uint64_t tokens = 0;
  for (const TraceRequest& request : trace) tokens += request.input_length + request.output_length + block_size;
  return tokens;
}

class Simulation final : Engine::Listener {
 public:
  Simulation(const Trace& trace, const Settings& settings, PolicyKind policy)
      : settings_(settings), arrivals_(trace, settings), routers_(settings, policy) {
    outcome_.policy = policy;
    for (std::size_t worker = 0; worker < settings.workers; ++worker) {
      engines_.emplace_back(settings, worker, static_cast<Listener&>(*this));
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
      if (next == engine_due) {
        drive(agenda_.begin()->second, [](Engine& engine) { engine.advance(); });
      } else if (next == arrival_due) {
        arrive(arrivals_.take());
      } else {
        routers_.advance(now_);
      }
    }
    routers_.add_figures(outcome_);
    std::ranges::stable_sort(outcome_.requests, {}, &Served::arrival_s);
    return std::move(outcome_);
  }

 private:
  struct Open {
    Arrival arrival;
    Served served;
    Reservation reservation;
  };

  void arrive(const Arrival& arrival) {
    const TraceRequest request = arrivals_.request_of(arrival);
    const std::size_t id = arrived_++;
    open_.emplace(id, Open{arrival, {.arrival_s = seconds(now_), .output_tokens = request.output_length}});
    Work work{id, block_hashes(request, settings_.block_size), request.input_length, request.output_length};
    routers_.route(work.hashes, work.input_tokens, now_, [this, work](Routed routed) mutable {
      Open& open = open_.at(work.id);
      open.reservation = std::move(routed.reservation);
      open.served.wait_s = seconds(now_) - open.served.arrival_s;
      drive(routed.decision.candidate, [&](Engine& engine) { engine.submit(std::move(work), now_); });
    });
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
    arrivals_.finished(open.arrival, now_);
  }

  void announced(std::size_t worker, EventBatch events) override { routers_.announce(worker, std::move(events), now_); }

  const Settings& settings_;
  Arrivals arrivals_;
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

Outcome simulate(const Trace& trace, const Settings& settings, PolicyKind policy) {
  validate(settings);
  // A cache that can take the whole trace behaves as any larger one does.
  const bool repeats = settings.sessions > 0 && settings.duration;
  const std::uint64_t enough = repeats ? ~std::uint64_t{0} : tokens_to_hold(trace, settings.block_size);
  Settings bounded = settings;
  bounded.cache_tokens = std::min(settings.cache_tokens, enough);
  bounded.host_cache_tokens = std::min(settings.host_cache_tokens, enough);
  const std::uint64_t blocks = (bounded.cache_tokens + bounded.host_cache_tokens) / settings.block_size;
  if (blocks > max_blocks / settings.workers) {
    throw std::invalid_argument(fmt::format("{} workers of {} blocks pass the limit of {} blocks; raise --block-size",
                                            settings.workers, blocks, max_blocks));
  }
  return Simulation(trace, bounded, policy).run();
}

double pooled_hit_rate(const Trace& trace, std::uint32_t block_size, std::uint64_t cache_tokens) {
  cache_tokens = std::min({cache_tokens, tokens_to_hold(trace, block_size), max_blocks * block_size});
  cache_tokens -= cache_tokens % block_size;
  BlockManager cache(bookkeeping_options(block_size, cache_tokens, nullptr));
  Traffic traffic;
  for (const TraceRequest& request : trace) {
    Slot slot = cache.open(block_hashes(request, block_size), request.input_length);
    slot.match();
    traffic.prompt_tokens += request.input_length;
    traffic.cached_tokens += slot.wait().tokens;
    const std::size_t kept = std::min<std::size_t>(request.input_length, cache_tokens);
    if (slot.allocate(kept)) slot.commit(kept);
  }
  return traffic.hit_rate();
}

}  // namespace kvatlas::sim
