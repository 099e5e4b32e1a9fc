#include "tools/sim/simulation.hpp"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "arrivals.hpp"
#include "engine.hpp"
#include "network.hpp"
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
        routers_(settings_, peer_ ? PolicyKind::least_loaded : parse_policy(policy),
                 std::bind_front(&Simulation::take_order, this)) {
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
      const Time fetch_due = network_.due().value_or(Time::max());
      const Time next = std::min({engine_due, arrival_due, fetch_due, routers_.due().value_or(Time::max())});
      if (next >= end) {
        outcome_.duration_s = seconds(next == Time::max() ? now_ : end);
        break;
      }
      now_ = next;
      if (peer_) peer_->poll(engines_, now_);
      if (!is_drained_ && !peer_ && settings_.drain_at && now_ >= Time(*settings_.drain_at)) {
        is_drained_ = true;
        routers_.drain(0, now_);
      }
      if (next == fetch_due) {
        end_fetch(network_.take());
      } else if (next == engine_due) {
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
    /// What the drained worker holds of it, if it is its conversation's first turn since the drain.
    std::uint32_t drained_tokens = 0;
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
      work.sent = now_;
      if (is_drained_) open.drained_tokens = newly_drained_tokens(work);
      if (routed.fetch) {
        awaiting_.emplace(last_order_, std::move(work));
      } else {
        drive(open.worker, [&](Engine& engine) { engine.submit(std::move(work), now_); });
      }
    };
    if (peer_) {
      const std::size_t worker = peer_->route(work.hashes, work.input_tokens);
      send(routers_.route_to(worker, std::move(work.hashes), work.input_tokens, now_));
    } else {
      routers_.route(std::move(work.hashes), work.input_tokens, now_, std::move(send));
    }
  }

  /// A request's order comes just before the request itself is sent.
  void take_order(std::size_t worker, std::uint64_t id, FetchOrder order) {
    last_order_ = id;
    network_.start(worker, id, std::move(order), now_);
    routers_.take_fetch_reply(id, std::nullopt, now_);
  }

  void end_fetch(const Network::Delivery& delivery) {
    ++outcome_.fetches;
    outcome_.fetched_tokens += std::uint64_t{delivery.result.blocks} * settings_.block_size;
    routers_.take_fetch_reply(delivery.order, delivery.result, now_);
    drive(delivery.worker, [&](Engine& engine) {
      engine.receive(delivery.blocks);
      if (auto waiter = awaiting_.extract(delivery.order)) engine.submit(std::move(waiter.mapped()), now_);
    });
  }

  /// Later turns of a conversation find the same prefix on the drained worker, and count for nothing.
  std::uint32_t newly_drained_tokens(const Work& work) {
    const auto prompt = std::span(work.hashes).first((std::max(work.input_tokens, 1U) - 1) / settings_.block_size);
    const std::size_t blocks = engines_.front().cached_blocks(prompt);
    if (blocks == 0 || !drained_prefixes_.insert(sequence_hashes(prompt.first(blocks)).back()).second) return 0;
    return static_cast<std::uint32_t>(blocks * settings_.block_size);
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
    outcome_.drained_tokens += open.drained_tokens;
    outcome_.kept_tokens += std::min(open.drained_tokens, cached_tokens);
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
  Network network_{settings_, engines_};
  /// The requests that wait for a fetch, by the id of its order.
  std::unordered_map<std::uint64_t, Work> awaiting_;
  std::uint64_t last_order_ = 0;
  bool is_drained_ = false;
  std::set<SequenceHash> drained_prefixes_;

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
  if (settings.fetch_rate > 0 && settings.host_cache_tokens == 0) {
    throw std::invalid_argument("--fetch-rate needs --host-cache-tokens, where fetched blocks land");
  }
  if (settings.drain_at && settings.workers < 2) throw std::invalid_argument("--drain-at needs a second worker");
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
