#include "routers.hpp"

#include <fmt/core.h>

#include <algorithm>

namespace kvatlas::sim {

namespace {

/// As often as real replicas report.
constexpr Duration share_loads_every = std::chrono::milliseconds(25);

}  // namespace

Routers::Routers(const Settings& settings, PolicyKind policy, const TakeOrder& take_order)
    : settings_(settings), random_(settings.seed) {
  for (std::uint64_t replica = 0; replica < settings.replicas; ++replica) {
    replicas_.emplace_back(
        SelectorOptions{.policy = policy, .seed = settings.seed + replica, .holds_for_caches = !settings.no_queue},
        QueueOptions{.timeout = settings.queue_timeout}, fleet_);
  }
  SourceInfo info{.block_size = settings.block_size,
                  .capacity_blocks = {settings.cache_tokens / settings.block_size,
                                      settings.host_cache_tokens / settings.block_size},
                  .rates = {static_cast<float>(settings.prefill_rate), static_cast<float>(settings.host_load_rate)}};
  for (std::size_t worker = 0; worker < settings.workers; ++worker) {
    const auto source = catalog_.open({.model = "m", .worker = fmt::format("{:06}", worker)}, FeedKind::log);
    if (settings.fetch_rate > 0) info.peer = {.address = std::to_string(worker), .fetches = true};
    source->set_info(info);
    source->set_order_outlet(std::make_shared<const OrderOutlet>(std::bind_front(take_order, worker)));
    source->update_status([](FeedStatus& status) {
      status.state = SyncState::exact;
      status.connected = true;
    });
  }
  pool_ = catalog_.pool("m", "default");
  for (Replica& replica : replicas_) replica.handover.advance({});
}

void Routers::route(std::vector<LocalHash> hashes, std::uint32_t tokens, Time now, std::function<void(Routed)> send) {
  catch_up(now);
  Replica& replica = replicas_[random_() % replicas_.size()];
  auto attempt = [this, &replica, prompt = hash_prompt(*pool_, std::move(hashes), tokens), send = std::move(send)](
                     const Patience& patience, Time time) {
    Routed routed = replica.selector.route(prompt, candidates_for(prompt), time, {.patience = patience}).value();
    const Hold hold = routed.decision.hold;
    if (hold == Hold::none) send(std::move(routed));
    return hold;
  };
  if (attempt(replica.queue.first_patience(), now) == Hold::none) return;
  if (!due()) advanced_ = now;
  replica.queue.enter({}, std::move(attempt), now);
}

void Routers::announce(std::size_t worker, EventBatch events, Time now) {
  deliveries_.push_back({now + from_ms(settings_.event_delay_ms), worker, std::move(events)});
}

std::vector<Candidate> Routers::candidates_for(const Prompt& prompt) const {
  std::vector<Candidate> candidates = find_candidates(*pool_, prompt);
  if (drained_) candidates[*drained_].eligible = candidates[*drained_].in_service = false;
  return candidates;
}

void Routers::take_fetch_reply(std::uint64_t id, const std::optional<FetchResult>& result, Time now) {
  for (Replica& replica : replicas_) replica.selector.take_fetch_reply(id, result, now);
}

void Routers::drain(std::size_t worker, Time now) {
  if (!due()) advanced_ = now;
  drained_ = worker;
  is_draining_ = true;
  fleet_.mark(pool_->sources()[worker]->key(), {.drained = true, .stamp = 1});
}

void Routers::hand_over(Time now) {
  CatalogSource& source = *pool_->sources()[*drained_];
  is_draining_ = false;
  for (Replica& replica : replicas_) {
    replica.handover.advance(now);
    is_draining_ |= replica.selector.load(source.id()).requests > 0 || replica.handover.moving(source.id()) > 0;
  }
  if (is_draining_) return;
  SourceInfo stopped = source.info();
  stopped.peer = {};
  source.set_info(stopped);
}

std::optional<Time> Routers::due() const {
  const bool none_waits = std::ranges::all_of(replicas_, [](const Replica& replica) { return replica.queue.empty(); });
  return none_waits && !is_draining_ ? std::nullopt : std::optional(advanced_ + RequestQueue::period);
}

void Routers::advance(Time now) {
  catch_up(now);
  advanced_ = now;
  for (Replica& replica : replicas_) replica.queue.advance(now);
  if (is_draining_) hand_over(now);
}

Routed Routers::route_to(std::size_t worker, std::vector<LocalHash> hashes, std::uint32_t tokens, Time now) {
  catch_up(now);
  const Prompt prompt = hash_prompt(*pool_, std::move(hashes), tokens);
  std::vector<Candidate> candidates = find_candidates(*pool_, prompt);
  for (std::size_t index = 0; index < candidates.size(); ++index) candidates[index].eligible = index == worker;
  return replicas_.front().selector.route(prompt, candidates, now, {.may_fetch = false}).value();
}

void Routers::catch_up(Time now) {
  for (; !deliveries_.empty() && deliveries_.front().time <= now; deliveries_.pop_front()) {
    pool_->sources()[deliveries_.front().worker]->apply(deliveries_.front().events);
  }
  if (replicas_.size() > 1 && now - loads_shared_ >= share_loads_every) share_loads(now);
}

void Routers::share_loads(Time now) {
  loads_shared_ = now;
  for (std::size_t from = 0; from < replicas_.size(); ++from) {
    const std::vector<SourceLoad> loads = replicas_[from].selector.own_loads();
    for (Replica& other : replicas_) {
      if (&other != &replicas_[from]) other.selector.set_replica_loads(std::to_string(from), loads, now);
    }
  }
}

void Routers::add_figures(Outcome& outcome) const {
  outcome.workers.resize(settings_.workers);
  for (const Replica& replica : replicas_) {
    const SelectorStatistics statistics = replica.selector.statistics();
    outcome.total += statistics.total;
    for (std::size_t i = 0; i < statistics.sources.size(); ++i) outcome.workers[i] += statistics.sources[i].traffic;
  }
}

}  // namespace kvatlas::sim
