#include "tools/sim/simulation.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>

#include "engine.hpp"
#include "routing/select/selector.hpp"

namespace kvatlas::sim {
namespace {

/// About 10 GB of bookkeeping.
constexpr std::uint64_t max_blocks = std::uint64_t{1} << 26;

Duration from_ms(double milliseconds) {
  return std::chrono::round<Duration>(std::chrono::duration<double, std::milli>(milliseconds));
}

double seconds(Time time) { return to_seconds(time.time_since_epoch()); }

std::uint64_t tokens_to_hold(const Trace& trace, std::uint32_t block_size) {
  std::uint64_t tokens = 0;
  for (const TraceRequest& request : trace) tokens += request.input_length + request.output_length + block_size;
  return tokens;
}

class Simulation final : Engine::Listener {
 public:
  Simulation(const Trace& trace, const Settings& settings, PolicyKind policy)
      : trace_(trace), settings_(settings), selector_({.policy = policy, .seed = settings.seed}) {
    outcome_.policy = policy;
    outcome_.requests.resize(trace.size());
    reservations_.resize(trace.size());
    const SourceInfo info{.block_size = settings.block_size,
                          .capacity_blocks = {settings.cache_tokens / settings.block_size,
                                              settings.host_cache_tokens / settings.block_size}};
    for (std::size_t worker = 0; worker < settings.workers; ++worker) {
      const auto source = catalog_.open({.model = "m", .worker = fmt::format("{:06}", worker)}, FeedKind::log);
      source->set_info(info);
      source->update_status([](FeedStatus& status) { status.state = SyncState::exact; });
      engines_.emplace_back(settings, trace, worker, static_cast<Listener&>(*this));
    }
    pool_ = catalog_.pool("m", "default");
  }

  Outcome run() {
    while (arrived_ < trace_.size() || !agenda_.empty()) {
      const std::optional<Time> arrival = next_arrival();
      if (arrival && (agenda_.empty() || *arrival < agenda_.begin()->first)) {
        now_ = *arrival;
        arrive(arrived_++);
      } else {
        now_ = agenda_.begin()->first;
        drive(agenda_.begin()->second, [](Engine& engine) { engine.advance(); });
      }
    }
    const SelectorStatistics statistics = selector_.statistics();
    outcome_.total = statistics.total;
    for (const SourceTraffic& source : statistics.sources) outcome_.workers.push_back(source.traffic);
    return std::move(outcome_);
  }

 private:
  struct Delivery {
    Time time;
    std::size_t worker;
    EventBatch events;
  };

  std::optional<Time> next_arrival() const {
    if (arrived_ == trace_.size()) return std::nullopt;
    if (settings_.in_flight == 0) return Time(from_ms(trace_[arrived_].timestamp_ms / settings_.speed));
    return arrived_ - finished_ < settings_.in_flight ? std::optional(now_) : std::nullopt;
  }

  /// The router gets the prompt and the events that have reached it, and nothing else.
  void arrive(std::size_t index) {
    for (; !deliveries_.empty() && deliveries_.front().time <= now_; deliveries_.pop_front()) {
      pool_->sources()[deliveries_.front().worker]->apply(deliveries_.front().events);
    }
    const TraceRequest& request = trace_[index];
    const Prompt prompt = hash_prompt(*pool_, block_hashes(request, settings_.block_size), request.input_length);
    Routed routed = selector_.route(prompt, find_candidates(*pool_, prompt), now_).value();
    reservations_[index] = std::move(routed.reservation);
    outcome_.requests[index] = {.arrival_s = seconds(now_), .output_tokens = request.output_length};
    drive(routed.decision.candidate, [&](Engine& engine) { engine.submit(index, now_); });
  }

  void drive(std::size_t worker, const auto& change) {
    Engine& engine = engines_[worker];
    if (engine.due()) agenda_.erase({*engine.due(), worker});
    change(engine);
    if (engine.due()) agenda_.emplace(*engine.due(), worker);
  }

  void first_token(std::size_t index) override {
    if (!settings_.no_stream) reservations_[index].prefill_complete(now_);
    outcome_.requests[index].ttft_s = seconds(now_) - outcome_.requests[index].arrival_s;
  }

  void finished(std::size_t index, std::uint32_t cached_tokens) override {
    reservations_[index].finish(now_, {.cached_tokens = cached_tokens});
    outcome_.requests[index].latency_s = seconds(now_) - outcome_.requests[index].arrival_s;
    ++finished_;
  }

  void announced(std::size_t worker, EventBatch events) override {
    if (arrived_ == trace_.size()) return;
    deliveries_.push_back({now_ + from_ms(settings_.event_delay_ms), worker, std::move(events)});
  }

  const Trace& trace_;
  const Settings& settings_;
  Catalog catalog_;
  std::shared_ptr<const Pool> pool_;
  Selector selector_;
  std::vector<Reservation> reservations_;
  std::deque<Engine> engines_;

  Time now_;
  /// When each busy engine is due.
  std::set<std::pair<Time, std::size_t>> agenda_;
  std::deque<Delivery> deliveries_;
  std::size_t arrived_ = 0;
  std::size_t finished_ = 0;
  Outcome outcome_;
};

}  // namespace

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
  const std::uint64_t enough = tokens_to_hold(trace, settings.block_size);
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
